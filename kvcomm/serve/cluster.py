"""Deploying replicas on Ray Serve, which routes to them, checks their health, restarts and scales them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import ray
import torch
from ray import serve

from kvcomm.errors import ConfigError, KVCommError, first_line
from kvcomm.serve.replica import Replica
from kvcomm.serve.settings import Blueprint, ClusterConfig

_ROUTER = "kvcomm.serve.router.TeamRouter"


@contextmanager
def deployed(blueprint: Blueprint, cluster: ClusterConfig, replicas: int | None, cpus: int | None) -> Iterator[Any]:
    """Yields the deployment's handle. A Ray that was started here is stopped again."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    local: dict[str, Any] = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    resources = {"num_cpus": cpus or max(1, (os.cpu_count() or 1) // (replicas or 1))}
    if not cluster.address and torch.cuda.is_available():
        resources["num_gpus"] = 1
    options = {
        "num_replicas": None if "autoscaling_config" in cluster.deployment else 1,
        "max_ongoing_requests": 8,
        "health_check_period_s": 2,
        "graceful_shutdown_timeout_s": blueprint.grace,
        "request_router_config": {"request_router_class": _ROUTER},
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
        **cluster.deployment,
    }
    options["ray_actor_options"] = (
        resources | options.get("ray_actor_options", {}) | ({"num_cpus": cpus} if cpus else {})
    )
    if replicas:
        options["num_replicas"] = replicas
    try:
        deployment = serve.deployment(Replica).options(
            **{key: value for key, value in options.items() if value is not None}
        )
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Ray Serve refused the deployment's options: {first_line(error)}") from None
    try:
        ray.init(cluster.address or "local", logging_level=logging.WARNING, **({} if cluster.address else local))
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"can't use Ray at {cluster.address}: {first_line(error)}") from None
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    name = f"kvcomm-{uuid4().hex[:8]}"
    try:
        if not cluster.address:  # a cluster may grow, but here the replicas would wait for ever
            _check_room(ray.cluster_resources(), options["ray_actor_options"], replicas or 1)
            serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        try:
            handle = serve.run(deployment.bind(blueprint), name=name, route_prefix=None)
        except RuntimeError as error:
            raise KVCommError(f"a replica didn't start: {str(error).strip().splitlines()[-1]}") from None
        try:
            yield handle
        finally:
            serve.delete(name)
    finally:
        ray.shutdown()


def _check_room(there: dict[str, float], each: dict[str, Any], replicas: int) -> None:
    for kind in ("CPU", "GPU"):
        if (needed := replicas * each.get(f"num_{kind.lower()}s", 0)) > there.get(kind, 0):
            raise ConfigError(
                f"{replicas} replicas need {needed:g} {kind}s, and this machine has {there.get(kind, 0):g}"
            )
