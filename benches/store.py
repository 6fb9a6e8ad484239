"""A Redis for the sidecars of a scenario. It keeps no file."""

from .rig import Rig, free_port


def start_redis(rig: Rig, *options: str) -> int:
    """Gives its port."""
    port = free_port()
    server = rig.spawn(
        "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *options
    )
    server.wait_for_port(port)
    return port


def redis_memory(rig: Rig, port: int, field: str) -> int:
    """One figure of `INFO memory`, in bytes."""
    memory = rig.run("redis-cli", "-p", port, "info", "memory")
    return int(memory.partition(f"{field}:")[2].split()[0])
