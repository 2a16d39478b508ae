# Runs either daemon: see docs/docker.md. Jobs run in the agent's container, so the base is theirs too.
# It must have Python 3.11 or later as `python3`, with its venv module, and useradd.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# For pip and uv, such as `--index-url URL`.
ARG INDEX_FLAGS=""
# Only root can write bytecode here later, so without it each job compiles what it imports.
ARG UV_COMPILE_BYTECODE=1
RUN python3 -m venv /tmp/tools && /tmp/tools/bin/pip install --quiet --no-cache-dir --no-compile ${INDEX_FLAGS} uv
COPY . /tmp/source
RUN python3 -m venv --without-pip /opt/nodeagent \
    && /tmp/tools/bin/uv pip install --quiet --no-cache --python /opt/nodeagent ${INDEX_FLAGS} /tmp/source dumb-init

FROM ${BASE}
COPY --from=build /opt/nodeagent /opt/nodeagent
# `nodeagent` is the coordinator's account, and `worker` is for jobs. Their ids are fixed, as volumes outlive images.
# The config is kept with the state, so that one volume holds all that must last.
RUN useradd --uid 7700 --user-group --home-dir /var/lib/nodeagent/coordinator --shell /bin/false nodeagent \
    && useradd --uid 7701 --user-group --create-home worker \
    && mkdir -p /var/lib/nodeagent/config \
    && ln -s /var/lib/nodeagent/config /etc/nodeagent \
    && ln -s /opt/nodeagent/bin/nodeagent /usr/local/bin/nodeagent
VOLUME /var/lib/nodeagent

# Asks whichever daemon is running for its /metrics, at the address that it has published. The certificate goes
# unchecked, since nothing is sent, and nothing that comes back is used.
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s CMD ["/opt/nodeagent/bin/python", "-I", "-c", "\
import pathlib, ssl, sys, urllib.request as web; \
from nodeagent.statedir import StateDir; \
folders = [StateDir(pathlib.Path('/var/lib/nodeagent', role)) for role in ('agent', 'coordinator')]; \
urls = [folder.endpoints().metrics for folder in folders if folder.owner()] or sys.exit('no daemon is running'); \
opener = web.build_opener(web.ProxyHandler({}), web.HTTPSHandler(context=ssl._create_unverified_context())); \
[opener.open(url, timeout=5).read() for url in urls]"]

# Supervisors leave the agent, and process 1 must reap them. It hands signals to the daemon alone.
ENTRYPOINT ["/opt/nodeagent/bin/dumb-init", "--single-child", "--", "/opt/nodeagent/bin/nodeagent"]
CMD ["agent", "--config", "/etc/nodeagent/agent.toml", "--state-dir", "/var/lib/nodeagent/agent"]
