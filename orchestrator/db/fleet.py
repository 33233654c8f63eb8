"""Providers, routes and workers."""

from collections.abc import Collection
from typing import Any

from orchestrator.db.channels import FLEET
from orchestrator.db.query import Query, dump, first_json, nothing
from orchestrator.domain.generation import MediaKind, Record
from orchestrator.routing.fleet import Advert, Fleet
from orchestrator.routing.snapshot import Snapshot


class OpenRoute(Record):
    name: str
    kind: MediaKind
    allow_params: list[str]


def current_config() -> Query[Any]:
    return Query("SELECT orchestrator.current_config()::text", first_json)


def apply_config(config: object, *, dry_run: bool) -> Query[Any]:
    """Gives the `old` configuration, `warnings`, and any `problem` that kept it in place."""
    sql = "SELECT orchestrator.apply_config(%(new)s, %(dry_run)s)::text"
    return Query(sql, first_json, {"new": dump(config), "dry_run": dry_run})


def set_disabled(provider: str, disabled: bool) -> Query[None]:
    sql = f"""UPDATE orchestrator.providers SET disabled = %(disabled)s WHERE name = %(provider)s
              RETURNING pg_notify('{FLEET}', '')"""
    return Query(sql, nothing, {"provider": provider, "disabled": disabled})


def reset_circuits(provider: str) -> Query[None]:
    return Query("SELECT orchestrator.reset_circuits(%(name)s)", nothing, {"name": provider})


def read() -> Query[Fleet]:
    # A worker counts for a minute after it stops, so that a deploy spills nothing to a later tier.
    sql = """
        SELECT json_build_object(
            'routes', (SELECT coalesce(json_object_agg(name, snapshot_id), '{}')
                       FROM orchestrator.routes),
            'providers', (
                SELECT coalesce(json_object_agg(name, json_build_object(
                    'config', config, 'revision', revision, 'disabled', disabled,
                    'at_limit', (orchestrator.provider_room(p) <= 0) IS TRUE)), '{}')
                FROM orchestrator.providers p),
            'breakers', ARRAY(
                SELECT json_build_object(
                    'provider', provider, 'model', model, 'key_id', key_id, 'error', error,
                    'probe_in', CASE WHEN probe_at IS NOT NULL
                                     THEN greatest(extract(epoch FROM probe_at - now()), 0) END,
                    'paused_for', greatest(extract(epoch FROM paused_until - now()), 0),
                    'changed_ago', extract(epoch FROM now() - nullif(changed_at, '-infinity')))
                FROM orchestrator.circuits WHERE probe_at IS NOT NULL OR paused_until > now()),
            'adverts', ARRAY(
                SELECT DISTINCT jsonb_build_object('routes', routes, 'keys', keys,
                    'loading', loading, 'problems', problems,
                    'live', NOT stopped AND seen_at > now() - interval '15 s')
                FROM orchestrator.workers WHERE seen_at > now() - interval '1 min')
        )::text"""
    return Query(sql, lambda rows: Fleet.model_validate_json(rows[0]))


def open_routes() -> Query[list[OpenRoute]]:
    """Those that take jobs now."""
    sql = """SELECT json_build_object('name', name, 'kind', spec -> 'kind',
                                      'allow_params', spec -> 'allow_params')::text
             FROM orchestrator.routes JOIN orchestrator.snapshots ON id = snapshot_id
             ORDER BY name"""
    return Query(sql, lambda rows: list(map(OpenRoute.model_validate_json, rows)), prepare=True)


def route_names() -> Query[list[str]]:
    """Every route that there has ever been."""
    return Query("SELECT DISTINCT spec ->> 'route' FROM orchestrator.snapshots", list)


def snapshots(ids: Collection[int]) -> Query[dict[int, Snapshot]]:
    sql = """SELECT coalesce(json_object_agg(id, spec), '{}')::text
             FROM orchestrator.snapshots WHERE id = ANY (%(ids)s)"""

    def by_id(rows: list[str]) -> dict[int, Snapshot]:
        return {int(key): Snapshot.model_validate(spec) for key, spec in first_json(rows).items()}

    return Query(sql, by_id, {"ids": list(ids)})


def check_in(
    name: str,
    advert: Advert,
    concurrency: int,
    running: int,
    processes: object,
    peers: object,
    *,
    stopped: bool,
    changed: bool,
) -> Query[None]:
    sql = f"""
        WITH seen AS (
            INSERT INTO orchestrator.workers
            VALUES (%(name)s, %(routes)s, %(keys)s, %(loading)s, %(problems)s, %(processes)s,
                    %(peers)s, %(concurrency)s, %(running)s, %(stopped)s, now())
            ON CONFLICT (name) DO UPDATE
            SET keys = excluded.keys, loading = excluded.loading, problems = excluded.problems,
                processes = excluded.processes, peers = excluded.peers,
                concurrency = excluded.concurrency, running = excluded.running,
                stopped = excluded.stopped, seen_at = now())
        SELECT pg_notify('{FLEET}', '') WHERE %(changed)s"""
    params = {
        "name": name,
        "routes": advert.routes,
        "keys": dump(advert.keys),
        "loading": dump(advert.loading),
        "problems": dump(advert.problems),
        "processes": dump(processes),
        "peers": dump(peers),
        "concurrency": concurrency,
        "running": running,
        "stopped": stopped,
        "changed": changed,
    }
    return Query(sql, nothing, params)
