"""The steps that are found in loops that mark none."""

import contextlib
import gc
import time

import pytest
import torch
from loops import PHASES, Diary
from torch import nn
from torch.utils.data import DataLoader

import torchprobe as tp
from torchprobe.hooks.finder import StepFinder


@contextlib.contextmanager
def found():
    gc.collect()  # optimizers of earlier tests
    diary = Diary()
    with tp.Probe(listeners=[diary]) as probe:
        finder = StepFinder(lambda: probe.timeline)
        try:
            yield diary
        finally:
            finder.remove()


def learner():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


class Samples(torch.utils.data.Dataset):
    def __init__(self, length, seconds=0):
        self.length, self.seconds, self.transform = length, seconds, nn.Identity()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.transform(torch.ones(4))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(6, 4))


def counts(step):
    return tuple(step.spans.get(phase, [0])[0] for phase in ("data", "forward", "backward", "optimizer"))


@pytest.mark.parametrize(
    ("source", "fetches"), [(DataLoader(Samples(6)), 1), (DataLoader(Stream()), 1), (torch.ones(6, 4), 0)]
)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_step_is_one_update(source, fetches, accumulate):
    model, optimizer = learner()
    with found() as diary:
        for _ in range(2):
            for index, batch in enumerate(source):
                model(batch).sum().backward()
                if (index + 1) % accumulate == 0:
                    optimizer.step()
    assert diary.numbers() == list(range(12 // accumulate))
    assert {counts(step) for step in diary.steps} == {(fetches * accumulate, accumulate, accumulate, 1)}


@pytest.mark.parametrize("source", [DataLoader(Samples(5)), torch.ones(5, 4)])
def test_two_optimizers_share_a_step(source):
    (generator, first), (critic, second) = learner(), learner()
    with found() as diary:
        for batch in source:
            with torch.no_grad():
                fake = generator(batch)
            critic(batch + fake).sum().backward()
            second.step()
            critic(batch + generator(batch)).sum().backward()
            first.step()
    assert diary.numbers() == list(range(5)) and {counts(step)[2:] for step in diary.steps} == {(2, 2)}


def test_an_optimizer_that_never_steps_shifts_no_number():
    (model, optimizer), _idle = learner(), learner()
    with found() as diary:
        for batch in torch.ones(5, 4):
            model(batch).sum().backward()
            optimizer.step()
    assert diary.numbers()[-3:] == [2, 3, 4]


def test_an_update_that_the_scaler_skips_is_still_a_step():
    (model, optimizer), scaler = learner(), torch.amp.GradScaler("cpu")
    with found() as diary:
        for index, batch in enumerate(torch.ones(4, 4)):
            scaler.scale(model(batch).sum() * (torch.inf if index == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [counts(step) for step in diary.steps] == [(0, 1, 1, 1)] * 4


def test_one_batch_used_again_and_again():
    model, optimizer = learner()
    with found() as diary:
        batch = next(iter(DataLoader(Samples(3))))
        for _ in range(4):
            model(batch).sum().backward()
            optimizer.step()
    assert diary.numbers() == [0, 1, 2, 3]


def evaluate_properly(model, loader):
    model.eval()
    with torch.no_grad():
        for batch in loader:
            model(batch)
    model.train()


def evaluate_with_an_inner_no_grad(model, loader):
    model.eval()
    for batch in loader:
        with torch.inference_mode():
            model(batch)
    model.train()


def evaluate_in_training_mode(model, loader):
    for batch in loader:
        with torch.no_grad():
            model(batch)


def evaluate_with_gradients(model, loader):
    for batch in loader:
        model(batch)


@pytest.mark.parametrize("same_loader", [False, True])
@pytest.mark.parametrize(
    "evaluate", [evaluate_properly, evaluate_with_an_inner_no_grad, evaluate_in_training_mode, evaluate_with_gradients]
)
def test_evaluation_and_checkpoints_are_never_waiting_for_data(evaluate, same_loader):
    (model, optimizer), training = learner(), DataLoader(Samples(4))
    held_out = training if same_loader else DataLoader(Samples(4))
    with found() as diary:
        evaluate(model, held_out)
        for _ in range(2):
            for index, batch in enumerate(training):
                model(batch).sum().backward()
                optimizer.step()
                if index == 1:
                    evaluate(model, held_out)
                    torch.save(model.state_dict(), "model.pt")
            evaluate(model, held_out)
    train = [step for step in diary.steps if step.stage == "train"]
    assert [counts(step) for step in train] == [(1, 1, 1, 1)] * 8
    assert 15 <= len(diary.numbers("validation")) <= 20
    assert sum("checkpoint" in step.events for step in diary.steps) == 2


def test_evaluation_without_a_loader_is_taken_off_the_step():
    model, optimizer = learner()
    with found() as diary:
        for batch in torch.ones(3, 4):
            model(batch).sum().backward()
            optimizer.step()
            evaluate_properly(model, torch.ones(2, 4))
    assert len(diary.numbers("validation")) == 6
    assert [counts(step) for step in diary.steps if step.stage == "train"] == [(0, 1, 1, 1)] * 3


def test_a_frozen_teacher_and_two_loaders_belong_to_the_step():
    (teacher, _), (student, optimizer) = learner(), learner()
    teacher.eval()
    with found() as diary:
        for labelled, unlabelled in zip(DataLoader(Samples(4)), DataLoader(Samples(4)), strict=True):
            with torch.no_grad():
                target = teacher(unlabelled)
            (student(labelled) - target).sum().backward()
            optimizer.step()
    assert [(step.stage, counts(step)) for step in diary.steps] == [("train", (2, 2, 1, 1))] * 4


def test_training_in_eval_mode_is_training():
    model, optimizer = learner()
    model.eval()
    with found() as diary:
        for batch in DataLoader(Samples(4)):
            model(batch).sum().backward()
            optimizer.step()
    assert diary.numbers() == [0, 1, 2, 3] and set(diary.steps[-1].host_ns) == PHASES


def test_an_error_in_a_step_is_recovered_from():
    model, optimizer = learner()
    with found() as diary:
        for index, batch in enumerate(DataLoader(Samples(5))):
            with contextlib.suppress(RuntimeError):
                model(batch[:, : 3 if index == 2 else 4]).sum().backward()
                optimizer.step()
    assert diary.numbers() == [0, 1, 2, 3] and not diary.numbers("validation")


@pytest.mark.parametrize("batches", [1, 3])
def test_a_loss_module_left_in_training_mode_hides_no_evaluation(batches):
    (model, optimizer), criterion = learner(), nn.MSELoss()
    training, held_out = DataLoader(Samples(2)), DataLoader(Samples(batches))
    with found() as diary:
        for _ in range(2):
            model.train()
            for batch in training:
                criterion(model(batch), batch[:, :1]).backward()
                optimizer.step()
            model.eval()
            for batch in held_out:
                with torch.no_grad():
                    criterion(model(batch), batch[:, :1])
    assert [counts(step) for step in diary.steps] == ([(1, 2, 1, 1)] * 2 + [(1, 2, 0, 0)] * batches) * 2


def test_a_closure_runs_inside_the_step_of_its_update():
    model, calls = nn.Linear(4, 1), []
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)

    def closure():
        calls[-1] += 1
        optimizer.zero_grad()
        (loss := (model(torch.ones(4)) - 5).square().sum()).backward()
        return loss

    with found() as diary:
        for _ in range(4):
            calls.append(0)
            optimizer.step(closure)
    assert [counts(step) for step in diary.steps] == [(0, number, number, 1) for number in calls]


def test_a_loss_without_gradients_shows_evaluation_in_training_mode():
    (model, optimizer), criterion, batch = learner(), nn.MSELoss(), torch.ones(2, 4)
    with found() as diary:
        for _ in range(3):
            with torch.no_grad():
                target = model(batch) + 1
            criterion(model(batch), target).backward()
            optimizer.step()
            for _ in range(2):
                with torch.no_grad():
                    criterion(model(batch), target)
    assert [(step.stage, counts(step)[2:]) for step in diary.steps] == [
        ("train", (1, 1)),
        ("validation", (0, 0)),
        ("validation", (0, 0)),
    ] * 3


@pytest.mark.parametrize("has_an_idle_optimizer", [False, True])
def test_one_batch_used_again_with_no_call_of_a_module(has_an_idle_optimizer):
    pairs = [learner() for _ in range(1 + has_an_idle_optimizer)]
    weight, optimizer = pairs[0][0][0].weight, pairs[0][1]
    with found() as diary:
        batch = next(iter(DataLoader(Samples(3))))
        for _ in range(20):
            (batch @ weight).sum().backward()
            optimizer.step()
    assert diary.numbers() == list(range(11 if has_an_idle_optimizer else 0, 20))


def test_a_fetch_between_forward_and_backward_is_no_evaluation():
    (model, optimizer), batches = learner(), iter(DataLoader(Samples(9)))
    with found() as diary:
        batch = next(batches)
        for _ in range(4):
            loss, batch = model(batch).sum(), next(batches)
            loss.backward()
            optimizer.step()
    assert [(step.stage, counts(step)[1:]) for step in diary.steps] == [("train", (1, 1, 1))] * 4
