"""Importing torch and transformers once for a whole `dvc repro`, not once for each stage.

The first heavy stage starts a process that imports them and waits. Each stage then runs in a fork
of it, with its own folder, arguments, variables and terminal. It holds none of this project's other
code, so an edit is never missed, and it ends by itself soon after the last stage.
"""

import gc
import hashlib
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import sysconfig
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

LIBRARIES = (
    "torch",
    "transformers.modeling_layers",
    "transformers.models.auto.tokenization_auto",
    "pydantic.main",
    "ruamel.yaml",
    "sklearn.feature_extraction.text",
    "matplotlib.figure",
    "mlflow.store.tracking.sqlalchemy_store",
)
IDLE_SECONDS, QUIET_SECONDS = 8, 4
SWITCH = "EMBEDDING_REPAIR_COLD"
# No library reads these as it loads, so one process can serve a series of experiments.
PER_STAGE = ("DVC_", "PWD", "OLDPWD")
# A GPU's driver does not survive a fork.
GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def hand_over(*, is_heavy: bool) -> None:
    """Run this command in the warm process and exit, or return if it is to run here."""
    if sys.platform != "linux" or SWITCH in os.environ or any(map(os.path.exists, GPU_FILES)):
        return
    with socket.socket(socket.AF_UNIX) as server:
        if server.connect_ex(address := _address()):
            # An experiment is sure to need it, so it may load while a light stage runs.
            if is_heavy or "DVC_EXP_NAME" in os.environ:
                _start(address)
            if not is_heavy:
                return
        try:
            with suppress(OSError):
                server.connect(address)
            if not _is_own(server):
                return
            own = {key: value for key, value in os.environ.items() if key.startswith(PER_STAGE)}
            request = json.dumps([str(Path.cwd()), sys.argv, own])
            socket.send_fds(server, [request.encode()], [0, 1, 2])
            while not select.select([server], [], [], QUIET_SECONDS)[0]:
                print("Loading torch ...", file=sys.stderr)
            # A server that was just leaving has not begun the work.
            if not server.recv(1):
                return
        except OSError:
            return
        signal.signal(signal.SIGINT, lambda *_: server.send(b"!"))
        status = server.recv(1)
    sys.exit(status[0] if status else "error: the stage was killed. It may have run out of memory.")


def _lasting_variables() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if not key.startswith(PER_STAGE)}


def _address() -> str:
    """Differs with anything that a new process would have seen differently."""
    installed = Path(sysconfig.get_path("purelib")).stat().st_mtime_ns
    setting = [sys.executable, installed, os.getuid(), os.getpgid(0), [*os.sched_getaffinity(0)]]
    digest = hashlib.sha256(json.dumps([setting, _lasting_variables()], sort_keys=True).encode())
    return f"\0embedding-repair-{digest.hexdigest()}"


def _start(address: str) -> None:
    # Binding fails if another stage has just started one.
    with socket.socket(socket.AF_UNIX) as listener, suppress(OSError):
        listener.bind(address)
        listener.listen()
        subprocess.Popen(
            [sys.executable, "-P", __file__],
            env={
                "MLFLOW_DISABLE_TELEMETRY": "true",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                **_lasting_variables(),
                SWITCH: "1",
            },
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def _is_own(connection: socket.socket) -> bool:
    _, user, _ = struct.unpack(
        "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return bool(user == os.getuid())


def _serve() -> None:
    listener, pending, children = socket.socket(fileno=os.dup(0)), list(LIBRARIES), set[int]()
    gc.disable()
    # What every heavy stage needs comes first, and the rest while no stage is waiting.
    for _ in range(3):
        import_module(pending.pop(0))
    # It compiles hundreds of patterns on its first call, which every loading of a model makes.
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("")
    idle = 0
    while idle < IDLE_SECONDS:
        if select.select([listener], [], [], 0 if pending else 1)[0]:
            with listener.accept()[0] as client:
                gc.freeze()
                if _is_own(client):
                    if not (child := os.fork()):
                        listener.close()
                        _run_for(client)
                    children.add(child)
            idle = 0
        elif pending:
            import_module(pending.pop(0))
        else:
            children = {child for child in children if not os.waitpid(child, os.WNOHANG)[0]}
            idle = 0 if children else idle + 1


def _run_for(client: socket.socket) -> NoReturn:
    status = 1
    try:
        request, streams, _, _ = socket.recv_fds(client, 1 << 16, 3)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        folder, sys.argv, variables = json.loads(request)
        os.environ.update(variables)
        os.chdir(folder)
        sys.path.insert(0, folder)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=_follow, args=[client], daemon=True).start()
        gc.enable()
        client.send(b"+")
        runpy.run_module("stages", run_name="__main__")
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        else:
            status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            client.send(bytes([status]))
        os._exit(0)


def _follow(client: socket.socket) -> None:
    """Share the fate of the command that we stand in for."""
    with suppress(OSError):
        while client.recv(1):
            os.kill(os.getpid(), signal.SIGINT)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _serve()
