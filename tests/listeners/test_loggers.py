"""Metrics and files reach the real clients, on local stores or offline."""

import gzip
import json
import threading
from pathlib import Path

import fsspec
import pandas
import pytest
from support import python, rows, script, warnings_in

import torchprobe as tp
from torchprobe.errors import OptionError

pytestmark = pytest.mark.filterwarnings("ignore")
KEY, TRACE = "torchprobe/train/rss_bytes", "torchprobe/run/rank0/trace-train-1.json"

TRAIN = """
import torchprobe as tp
def during(step): pass
def train(logger, **options):
    with tp.Probe(output="run", stats="every 2", logger=logger, **{"trace": "1", "upload": True, **options}) as probe:
        for step in probe.steps(range(5)): during(step)
"""
exec(TRAIN, names := {})
train = names["train"]


def test_tensorboard():
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("board") as writer:
        train(writer)
    assert [event.step for event in EventAccumulator("board").Reload().Scalars(KEY)] == [0, 2, 4]
    assert Path("board", TRACE).read_bytes() == Path("run/rank0/trace-train-1.json").read_bytes()


def test_fabrics_csv_logger():
    logger = pytest.importorskip("lightning.fabric.loggers").CSVLogger("logs", version=0)
    train(logger)
    logger.save()
    assert list(pandas.read_csv(Path(logger.log_dir, "metrics.csv"))["step"]) == [0, 2, 4]
    assert Path(logger.log_dir, TRACE).exists()


@pytest.mark.parametrize("through_lightning", [False, True])
def test_mlflow(through_lightning):
    pytest.importorskip("mlflow")
    source = f"""
        import mlflow
        if {through_lightning}:
            from lightning.pytorch.loggers import MLFlowLogger
            train(logger := MLFlowLogger(tracking_uri=mlflow.get_tracking_uri()))
            run_id = logger.run_id
        else:
            with mlflow.start_run() as run:
                train(mlflow)
            run_id = run.info.run_id
        client = mlflow.MlflowClient()
        assert sorted(metric.step for metric in client.get_metric_history(run_id, {KEY!r})) == [0, 2, 4]
        assert [file.path for file in client.list_artifacts(run_id, "torchprobe/run/rank0")] == [{TRACE!r}]
    """
    store = {"MLFLOW_TRACKING_URI": Path("store").absolute().as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    python(script(TRAIN, source), env={**store, "MLFLOW_DISABLE_TELEMETRY": "true"})


@pytest.mark.parametrize("through_lightning", [False, True])
def test_wandb_offline_keeps_its_own_step(through_lightning):
    pytest.importorskip("wandb")
    source = f"""
        import wandb
        from lightning.pytorch.loggers import WandbLogger
        run = wandb.init()
        def during(step): run.log({{'mine': step}})
        train(WandbLogger(experiment=run) if {through_lightning} else run)
        print(run.step)
        run.finish()
    """
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": Path.cwd()}
    step = int(python(script(TRAIN, source), env=offline).stdout)
    [folder] = Path("wandb").glob("offline-run-*")
    assert next(folder.glob("*.wandb")).read_bytes().count(KEY.encode()) >= 3
    assert (folder / "files" / TRACE).exists() and (through_lightning or step == 5)


def test_a_url_gets_metrics_and_a_gzipped_copy():
    train(Path("store").absolute().as_uri(), trace=tp.Trace("1", compress=True))
    assert gzip.decompress(Path(f"store/{TRACE}.gz").read_bytes()) == Path("run/rank0/trace-train-1.json").read_bytes()
    files = sorted(Path("store/torchprobe/run/rank0").glob("metrics-*.jsonl"))
    assert [json.loads(line)["step"] for file in files for line in file.read_text().splitlines()] == [0, 2, 4]


def test_a_store_that_cannot_append_keeps_every_sample_and_is_never_called_by_the_training_thread(monkeypatch):
    stored = []

    class Bucket(fsspec.AbstractFileSystem):
        def put_file(self, local, remote):
            stored.append((remote, Path(local).read_text(), threading.current_thread()))

    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr("torchprobe.publish.listener.SECONDS_PER_METRICS_FILE", 0)
    train("bucket://name", trace="never"), train("bucket://name", trace="never")
    names, texts, threads = zip(*stored, strict=True)
    assert [json.loads(line)["step"] for line in "".join(texts).splitlines()] == [0, 2, 4] * 2
    assert len(set(names)) == len(names) and threading.current_thread() not in threads


@pytest.mark.parametrize("ending", ["pass", "raise KeyError('mine')"])
def test_a_store_that_needs_a_thread_pool_gets_the_files_of_a_probe_that_closes_at_exit(ending):
    source = f"""
        import concurrent.futures, fsspec.implementations.local, time, torchprobe as tp
        class Pooled(fsspec.implementations.local.LocalFileSystem):
            def put_file(self, *paths):
                time.sleep(0.5)
                concurrent.futures.ThreadPoolExecutor().submit(super().put_file, *paths).result()
        fsspec.register_implementation("file", Pooled, clobber=True)
        for step in tp.Probe(output="run", trace="1:9", upload="./store").steps(range(2)): pass
        {ending}
    """
    done = python(script(source), code=int(ending != "pass"))
    assert Path("store", TRACE).exists() and not warnings_in(done.stderr)


def test_training_on_a_thread_goes_on_being_recorded_after_the_main_thread_has_ended():
    source = """
        import threading, time, torchprobe as tp
        probe = tp.Probe(output="run", upload="./store").start()
        threading.Thread(target=lambda: [time.sleep(0.2) for _ in probe.steps(range(5))]).start()
    """
    python(script(source))
    assert [row["step"] for row in rows("run")] == list(range(5))


def test_a_warning_leaves_out_the_credentials_in_a_url(warnings):
    train("unknown://me:canary@store/runs?token=canary", trace="never")
    [warning] = warnings()
    assert "unknown://store/runs" in warning and "canary" not in warning


class Client:
    run_id = "id"

    def __init__(self):
        self.experiment, self.files, self.metrics = self, [], []

    def log_hyperparams(self): ...

    def log_metrics(self, metrics, step):
        self.metrics.append(step)

    def log_artifact(self, run_id, path, folder):
        self.files.append((Path(path).name, threading.current_thread() is threading.main_thread()))


@pytest.mark.parametrize("upload", [False, True])
def test_a_file_goes_once_off_the_training_thread_and_only_if_asked(upload):
    train(client := Client(), upload=upload)
    assert client.files == [("trace-train-1.json", False)] * upload and client.metrics == [0, 2, 4]


def test_a_broken_logger_costs_only_itself_and_a_network_error_only_its_sample(warnings):
    class Failing(Client):
        def __init__(self, error):
            super().__init__()
            self.error = error

        def log_metrics(self, metrics, step):
            if step == 0 and self.error:
                raise self.error
            self.metrics.append(step)

    clients = [Failing(ValueError("broken")), Failing(ConnectionRefusedError(111, "refused")), Failing(None)]
    train(clients, trace="never")
    assert [client.metrics for client in clients] == [[], [2, 4], [0, 2, 4]] and len(warnings()) == 2


def test_a_second_trainers_loggers_take_over():
    clients = Client(), Client()
    with tp.Probe(stats="always") as probe:
        for client in clients:
            list(probe.start(loggers=[client]).steps(range(2)))
    assert [client.metrics for client in clients] == [[0, 1], [2, 3]]


def test_a_rank_whose_logger_is_a_dummy_keeps_its_files_or_says_so(warnings, monkeypatch):
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true"), monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr(pytest.importorskip("lightning.fabric.utilities").rank_zero_only, "rank", 1)
    board = loggers.CSVLogger("logs", version=0)
    train([board, loggers.MLFlowLogger(tracking_uri=Path("store").absolute().as_uri())])
    [warning] = warnings()
    assert Path(board.log_dir, TRACE).exists() and "MLFlowLogger works on rank 0 only" in warning


def test_what_is_no_logger_is_refused_at_construction():
    with pytest.raises(OptionError, match="SummaryWriter"):
        tp.Probe(logger=object())
