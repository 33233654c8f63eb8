# From the repository's root:
#   docker build -f deploy/Dockerfile -t orchestrator .
#   docker build -f deploy/Dockerfile -t orchestrator-local --build-arg EXTRAS=local,tracing .
# The second runs local models. PyTorch's wheels bring CUDA, and the host brings the driver.

FROM python:3.13-slim AS build
ARG EXTRAS=server,tracing
WORKDIR /source
COPY README.md alembic.ini constraints.txt pyproject.toml ./
COPY migrations migrations
COPY orchestrator orchestrator
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m venv /opt/orchestrator \
    && /opt/orchestrator/bin/pip install --constraint constraints.txt ".[$EXTRAS]"

FROM python:3.13-slim
RUN useradd --uid 10001 --user-group --create-home orchestrator
COPY --from=build /opt/orchestrator /opt/orchestrator
ENV PATH=/opt/orchestrator/bin:$PATH
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/orchestrator
ENTRYPOINT ["orchestrator"]
CMD ["worker"]
