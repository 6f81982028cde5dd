# Adds shardsched to an image, usually the cloud's own nova-scheduler image. See docs/deploying.md.
# The base image's entry point, command and health check are kept.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

# A shell command for a base image that lacks Python 3.11 or later, or its venv module.
ARG INSTALL_PYTHON=true
ARG PYTHON=python3
# The base image's user. A build cannot return to that user without its name.
ARG RUN_AS=nova

USER root
RUN id "${RUN_AS}" && sh -c "${INSTALL_PYTHON}"

# shardsched has its own environment, because an older Nova needs older libraries.
# The checkout is mounted and not copied, so that no layer keeps a password from its etc folder.
RUN --mount=type=bind,target=/mnt/shardsched,rw \
    "${PYTHON}" -m venv /opt/shardsched \
    && /opt/shardsched/bin/pip install --no-cache-dir /mnt/shardsched

# Only these two commands go on the PATH, so `python` is still Nova's, which openstack-helm's probe needs.
RUN mkdir /opt/shardsched/commands \
    && ln -s ../bin/shardsched /opt/shardsched/commands/shardsched \
    && ln -s ../bin/shardsched-nova-scheduler /opt/shardsched/commands/nova-scheduler
ENV PATH=/opt/shardsched/commands:${PATH}

USER ${RUN_AS}
