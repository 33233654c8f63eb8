// Keeps the part of a page that is marked `data-live` up to date. Its value is the pause in seconds.
"use strict";

const USUAL_PAUSE = 4;
const TIMEOUT = 15;

// Changes only what differs, so that pictures, focus and the scroll position stay.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE || old.nodeName !== fresh.nodeName || old.id !== fresh.id) {
    old.replaceWith(fresh);
    return;
  }
  if (isAimedAt(old)) return;
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  if (old.hasAttribute("data-calm")) {
    // Cards move along as new ones come. Each keeps its picture.
    const kept = (node) => (node.id && document.getElementById(node.id)) || node;
    const wanted = freshes.map(kept);
    old.replaceChildren(...wanted);
    wanted.forEach((node, place) => patch(node, freshes[place]));
    return;
  }
  freshes.forEach((node, place) => (olds[place] ? patch(olds[place], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

// What is marked `data-calm` does not change under a pointer that may be about to click it.
function isAimedAt(element) {
  const isHovered = element.matches(":hover") && matchMedia("(hover: hover)").matches;
  return element.hasAttribute("data-calm") && (isHovered || element.querySelector(":focus-visible"));
}

async function refresh(live) {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT * 1000) });
  if (response.redirected) return location.reload(); // The log-in has ended.
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById(live.id);
  patch(live, fresh.cloneNode(true));
  // A job's page stops at its end, but not before a button that was held back has changed.
  if (live.querySelector("[data-calm]:is(:hover, :focus-within)")) live.dataset.live ??= "1";
}

async function keepLive(live) {
  const stale = document.getElementById("stale");
  while (live.hasAttribute("data-live")) {
    await new Promise((wake) => setTimeout(wake, (live.dataset.live || USUAL_PAUSE) * 1000));
    if (document.hidden || getSelection().toString()) continue;
    stale.hidden = await refresh(live).then(() => true, () => false);
  }
}

document.querySelectorAll("[data-live]").forEach(keepLive);
