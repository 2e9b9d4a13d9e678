"""Where metrics and finished files can be sent. Each client is recognised by its methods, so none is imported."""

import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchprobe.errors import OptionError
from torchprobe.log import warn_of_failure, warn_once

SendMetrics = Callable[[dict[str, float], int], object]
SendFile = Callable[[Path, str], object]
"""Takes the file, and the folder to put it in, such as `torchprobe/RUN/rank0`."""

_MAX_NETWORK_ERRORS = 10
_NO_REAL_CLIENT_HAS = "torchprobe_probes_for_a_dummy"
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|\?.*")  # a name appears in warnings, and so in the job's log


@dataclass(eq=False)
class Destination:
    name: str
    send_metrics: SendMetrics | None
    """With None, metrics go there as files."""
    send_file: SendFile | None
    is_broken: bool = False
    _network_errors: int = 0

    def give_up(self, error: Exception, what: str = "") -> None:
        """A network error costs only what was being sent, unless it keeps coming. Any other ends the sending."""
        action = " ".join(filter(None, ["sending", what, "to", self.name]))
        warn_of_failure(action, error, topic=f"destination {id(self)}")
        self._network_errors += 1
        self.is_broken = not isinstance(error, OSError) or self._network_errors >= _MAX_NETWORK_ERRORS


def copy_under(url: str) -> SendFile:
    def send(path: Path, folder: str) -> None:
        import fsspec

        filesystem, root = fsspec.core.url_to_fs(url)
        filesystem.makedirs(posixpath.join(root, folder), exist_ok=True)
        filesystem.put_file(str(path), posixpath.join(root, folder, path.name))

    return send


def _wandb_metrics(run: Any) -> SendMetrics:
    # Committing, or passing step=, would move W&B's own step and make it drop the user's rows.
    return lambda metrics, step: run.log({**metrics, "torchprobe/step": step}, commit=False)


def _wandb_file(run: Any, path: Path, folder: str) -> None:
    copy_under(run.dir)(path, folder)
    run.save(os.path.join(run.dir, folder, path.name), base_path=run.dir, policy="now")


def _is_wandb_run(client: Any) -> bool:
    return hasattr(client, "log") and hasattr(client, "save") and hasattr(client, "define_metric")


def _lightning_logger(logger: Any, name: str) -> Destination:
    def send_file(path: Path, folder: str) -> None:
        experiment = logger.experiment
        if hasattr(experiment, _NO_REAL_CLIENT_HAS):  # on ranks above 0 it is a dummy that takes any call
            experiment = None
            if hasattr(type(logger), "run_id") or "wandb" in name.lower():
                warn_once(f"{name} works on rank 0 only, so this rank's files stay local. Give `upload` a URL instead.")
                return
        if hasattr(logger, "run_id") and hasattr(experiment, "log_artifact"):
            experiment.log_artifact(logger.run_id, str(path), folder)
        elif _is_wandb_run(experiment):
            _wandb_file(experiment, path, folder)
        elif directory := getattr(logger, "log_dir", None) or getattr(logger, "save_dir", None):
            copy_under(str(directory))(path, folder)
        else:
            warn_once(f"{name} has no folder, so {path.name} stays local. Give `upload` a URL instead.")

    return Destination(name, logger.log_metrics, send_file)


def destination(client: Any) -> Destination:
    name = type(client).__name__
    if isinstance(client, str | os.PathLike):
        return Destination(_CREDENTIALS.sub("", str(client)), None, copy_under(str(client)))
    if hasattr(client, "log_hyperparams") and hasattr(client, "log_metrics"):
        return _lightning_logger(client, name)
    if hasattr(client, "add_scalar"):
        return Destination(
            name,
            lambda metrics, step: [client.add_scalar(key, value, step) for key, value in metrics.items()],
            lambda path, folder: copy_under(client.get_logdir())(path, folder),
        )
    if _is_wandb_run(client):
        return Destination(name, _wandb_metrics(client), lambda path, folder: _wandb_file(client, path, folder))
    if getattr(client, "__name__", None) == "mlflow":
        return _mlflow_module(client)
    if hasattr(client, "log_metrics"):
        return Destination(name, client.log_metrics, None)
    raise OptionError(
        f"logger={client!r} is not a Lightning or Fabric logger, a SummaryWriter, a W&B run, the mlflow module, a URL "
        "or an object with log_metrics(metrics, step)."
    )


def _mlflow_module(mlflow: Any) -> Destination:
    def run_id() -> str:
        # The active run is per thread, and logging without one would start a run that the user did not ask for.
        if active := mlflow.active_run():
            known.append(active.info.run_id)
            del known[:-1]
        if not known:
            raise RuntimeError("MLflow has no active run")
        return known[0]

    known: list[str] = [active.info.run_id] if (active := mlflow.active_run()) else []
    return Destination(
        "mlflow",
        lambda metrics, step: mlflow.log_metrics(metrics, step=step, run_id=run_id()),
        lambda path, folder: mlflow.log_artifact(str(path), folder, run_id=run_id()),
    )


def destinations(logger: Any) -> list[Destination]:
    return [
        destination(client)
        for client in (logger if isinstance(logger, list | tuple) else [logger])
        if client is not None and client is not False
    ]
