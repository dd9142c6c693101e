"""What the Trainer resumes unasked, and where it goes on in the data."""

import io
import multiprocessing
import os
import random
import tarfile
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import distckpt

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

BOTH_WAYS = r".*resume_from_checkpoint=False.*resume_from_checkpoint=True"


@pytest.fixture(scope="module")
def t():
    from tests.integrations import trainers

    return trainers


@pytest.fixture(scope="module")
def stock(t):
    return t.transformers.Trainer


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, rows, seed):
        self.rows, self.generator = rows, np.random.default_rng(seed)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = torch.from_numpy(self.generator.integers(2, size=8))
        return {"input_ids": self.rows[index]["input_ids"] * noise, "labels": self.rows[index]["labels"]}


def named(model, name):
    model.name_or_path = name
    return model


def test_another_experiment_in_the_same_folder_is_refused_before_anything_changes(t, tmp_path):
    rows = t.rows(200)

    def fold(number):
        return rows[: 20 * number] + rows[20 * (number + 1) :]

    def with_config(**settings):
        config = t.gpt().config
        config.update(settings)
        return t.transformers.GPT2LMHeadModel(config)

    @dataclass
    class Collator:
        masked: float

        def __call__(self, examples):
            return t.transformers.default_data_collator(examples)

    first = {"data": fold(4), "max_steps": 2, "trainer_arguments": {"data_collator": Collator(0.15)}}
    t.trained(tmp_path, model=named(t.gpt(), "org/small"), **first)
    for change, cause in [
        ({"learning_rate": 0.01}, "learning_rate was 0.05 and is 0.01"),
        ({"seed": 1}, "seed was 42 and is 1"),
        ({"warmup_steps": 1}, "warmup_steps was 0"),
        ({"data": fold(5)}, "other samples"),
        ({"data": rows}, "had 180 samples and has 200"),
        ({"model": t.gpt(dropout=0.2)}, "config.resid_pdrop was 0.1"),
        ({"model": with_config(n_head=4)}, "config.n_head was 2"),
        ({"model": with_config(activation_function="relu")}, "was 'gelu_new' and is 'relu'"),
        ({"trainer_arguments": {"data_collator": Collator(0.4)}}, "collator's masked was 0.15"),
        ({"model": named(t.gpt(seed=1), "org/other")}, "the model was 'small' and is 'other'"),
    ]:
        trainer = t.build(tmp_path, **first | change)
        before = {name: value.clone() for name, value in t.weights(trainer.model).items()}
        with pytest.raises(distckpt.StateMismatchError, match=cause + BOTH_WAYS):
            trainer.train()
        torch.testing.assert_close(t.weights(trainer.model), before, rtol=0, atol=0)
    assert [info.step for info in distckpt.list_checkpoints(tmp_path)] == [1, 2]
    t.trained(tmp_path, model=named(t.gpt(), "/scratch/copy-7"), **first)
    t.trained(tmp_path, model=with_config(use_cache=False, dtype="float32", problem_type="regression"), **first)


def test_a_second_train_on_other_data_is_refused_and_both_ways_on_work(t, stock, tmp_path):
    trainers = [t.trained(tmp_path / "stock", stock, max_steps=2), t.trained(tmp_path / "run", max_steps=2)]
    for trainer in trainers:
        trainer.train_dataset = t.rows(10, seed=3)
    with pytest.raises(distckpt.StateMismatchError, match="other samples"):
        trainers[1].train()
    for trainer in trainers:
        torch.manual_seed(0)
        trainer.train(False)
    t.assert_same_run(trainers[1], trainers[0])
    t.trained(tmp_path / "run", resume=True, data=t.rows(10, seed=4), max_steps=3, callbacks=[counter := t.At()])
    assert counter.steps == [3]


def test_the_arguments_of_a_subclass_and_an_optimizer_of_the_users_count(t, tmp_path):
    @dataclass
    class Arguments(t.transformers.TrainingArguments):
        temperature: float = 1.0
        max_hours: float = 1.0

    def train(lr=0.1, momentum=0, **arguments):
        model, args = t.gpt(), Arguments(tmp_path, max_steps=1, use_cpu=True, disable_tqdm=True, **arguments)
        t.Trainer(
            model, args, train_dataset=t.rows(8), optimizers=(torch.optim.SGD(model.parameters(), lr, momentum), None)
        ).train()

    train()
    train(max_hours=0.5)
    with pytest.raises(distckpt.StateMismatchError, match=r"temperature was 1\.0 and is 2\.0"):
        train(temperature=2.0)
    with pytest.raises(distckpt.StateMismatchError, match=r"lr was \[0\.1\] and is \[0\.2\]"):
        train(lr=0.2)
    with pytest.raises(distckpt.StateMismatchError, match=r"momentum was 0 and is 0\.9"):
        train(momentum=0.9)


def test_sound_restarts_go_on(t, tmp_path):
    changes = [
        {},
        {"model": t.gpt(seed=7), "logging_steps": 1, "run_name": "again", "eval_strategy": "epoch"},
        {"num_train_epochs": 9, "warmup_steps": 3},
        {"max_steps": 20, "dataloader_num_workers": 1},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1},
    ]
    for step, change in enumerate(changes, 1):
        unseeded = Noisy(t.rows(10), seed=None)
        t.crash_after(step, tmp_path, data=unseeded, callbacks=[counter := t.At()], **change)
        assert counter.steps[0] == step
    with pytest.raises(distckpt.StateMismatchError, match="other samples"):  # the labels are steady
        t.trained(tmp_path, data=Noisy(t.rows(10, seed=1), seed=None), **changes[-1])


def test_a_stock_checkpoint_is_taken_only_when_asked_for(t, stock, tmp_path):
    t.crash_after(4, tmp_path, stock)
    with pytest.raises(distckpt.StateMismatchError, match="checkpoint-4.*no record of its data" + BOTH_WAYS):
        t.trained(tmp_path, data=t.rows(10, seed=3))  # the next fold
    t.crash_after(6, tmp_path, resume=True, callbacks=[counter := t.At()])
    t.trained(tmp_path, callbacks=[counter])
    assert counter.steps == [5, 6, 7, 7, 8, 9]


def test_a_shuffled_stream_goes_on_in_the_same_process_after_its_first_epoch(t, tmp_path):
    import datasets

    rows = [{name: ids.tolist() for name, ids in row.items()} for row in t.rows(12)]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset(3).shuffle(1, buffer_size=4)
    trainer = t.build(tmp_path, data=stream, max_steps=9, callbacks=[counter := t.At(7)])
    with pytest.raises(t.Crash):
        trainer.train()
    counter.step = None
    trainer.train()
    assert counter.steps == list(range(1, 10))


def test_a_sweep_from_one_checkpoint_does_not_return_the_last_trial(t, tmp_path):
    t.trained(tmp_path / "base", max_steps=1)
    t.trained(tmp_path / "run", resume=tmp_path / "base", max_steps=2)
    with pytest.raises(distckpt.StateMismatchError, match="learning_rate was"):
        t.trained(tmp_path / "run", resume=tmp_path / "base", max_steps=2, learning_rate=0.01)


def test_reading_the_sample_moves_neither_a_file_nor_an_iterator_nor_a_pipe(t, tmp_path):
    from distckpt.integrations.transformers.data_sample import sample_data

    lines = [f"{number:05000}\n" for number in range(100)]
    (tmp_path / "lines").write_text("".join(lines))
    reader, writer = os.pipe()
    os.write(writer, b"a\nb\n")
    os.close(writer)
    with open(tmp_path / "lines") as file, open(reader) as pipe:
        for source, expected in (file, lines), (pipe, ["a\n", "b\n"]), (iter(lines), lines):
            assert sample_data(Stream(source)) == {}
            assert list(source) == expected
    assert sample_data(Stream(lines)) == sample_data(Stream(lines)) != sample_data(Stream(lines[1:]))


def test_reading_the_sample_leaves_counters_in_shared_memory_alone(t):
    from distckpt.integrations.transformers.data_sample import sample_data

    passes, epoch = multiprocessing.Value("i", 3), torch.tensor(5).share_memory_()

    class Counting(Stream):
        def __iter__(self):
            passes.value += 1
            epoch.add_(1)
            return super().__iter__()

    assert sample_data(Counting([1, 2])) == sample_data(Stream([1, 2])) != {}
    assert (passes.value, epoch.item()) == (3, 5)


def test_files_that_were_copied_to_another_folder_are_the_same_data(t):
    from distckpt.integrations.transformers.data_sample import sample_data

    assert sample_data(["/job-1/a.png"]) == sample_data(["/job-2/a.png"]) != sample_data(["/job-2/b.png"])


def shards(t, folder, count=12):
    import webdataset

    with tarfile.open(folder / "shard.tar", "w") as archive:
        for number, row in enumerate(t.rows(count)):
            info, data = tarfile.TarInfo(f"{number}.ids"), bytes(row["input_ids"].tolist())
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return webdataset.DataPipeline(
        webdataset.SimpleShardList(str(folder / "shard.tar")),
        webdataset.tarfile_to_samples(),
        webdataset.detshuffle(count, count),
        webdataset.map(lambda sample: dict.fromkeys(["input_ids", "labels"], torch.tensor(list(sample["ids"])))),
    )


class Masking:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, examples):
        ids = torch.stack([example["input_ids"] for example in examples])
        return {"input_ids": ids * self.generator.randrange(2), "labels": ids}


@pytest.mark.parametrize(
    "kind", ["detshuffle", "detshuffle in a persistent worker", "generators", "generators of a stream"]
)
def test_the_datas_own_state_comes_back(t, stock, tmp_path, kind):
    def options():
        if "generators" in kind:  # evaluation draws from the collator's too
            parts = {"trainer_arguments": {"data_collator": Masking()}, "eval_strategy": "steps", "eval_steps": 2}
            data = Stream(t.rows(12)) if "stream" in kind else Noisy(t.rows(10), seed=0)
            return parts | {"data": data, "max_steps": 9}
        workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True} if "worker" in kind else {}
        return {"data": shards(t, tmp_path), "max_steps": 9} | workers

    oracle = t.trained(tmp_path / "stock", stock, **options())
    for step in 2, 3, 4, 7:
        t.crash_after(step, tmp_path / "run", **options())
    t.assert_same_run(t.trained(tmp_path / "run", **options()), oracle)


@pytest.mark.parametrize(("seed", "shards"), [(1, 3), (None, 1)])  # the order of shards is drawn once, and is no state
def test_a_shuffled_stream_of_the_datasets_library_goes_on_even_without_a_seed(t, tmp_path, seed, shards):
    import datasets

    rows = [{name: ids.tolist() for name, ids in row.items()} for row in t.rows(12)]

    def options():
        stream = datasets.Dataset.from_list(rows).to_iterable_dataset(shards).shuffle(seed, buffer_size=4)
        return {"data": stream, "max_steps": 6}

    before, after = {}, {}
    t.crash_after(4, tmp_path, recording(t.Trainer, before), **options())
    before.popitem()
    t.trained(tmp_path, recording(t.Trainer, after), **options())
    counts = Counter(sample for batch, _ in [*before.values(), *after.values()] for sample in batch)
    assert list(counts.values()) == [2] * 12


def recording(cls, seen):
    class Recording(cls):
        def training_step(self, model, inputs, *args):
            self.pending = [*getattr(self, "pending", []), *map(tuple, inputs["labels"].tolist())]
            if self.accelerator.sync_gradients:
                seen[self.state.global_step + 1, len(seen)] = self.pending, self.optimizer.param_groups[0]["lr"]
                self.pending = []
            return super().training_step(model, inputs, *args)

    return Recording


def run_with_sizes(t, folder, sizes, stop, first=None, **options):
    """The samples that were trained on, in order, then the rates of the second part, and its trainer."""
    (size, more), (new_size, new_more) = sizes
    options |= {"gradient_accumulation_steps": 1}
    before, after = {}, {}
    t.crash_after(
        stop, folder, recording(first or t.Trainer, before), per_device_train_batch_size=size, **options | more
    )
    before.popitem()  # the step that crashed
    resume = True if first else None
    cls = recording(t.Trainer, after)
    trainer = t.trained(folder, cls, resume, per_device_train_batch_size=new_size, **options | new_more)
    samples = [sample for batch, _ in [*before.values(), *after.values()] for sample in batch]
    return samples, {step: rate for (step, _), (_, rate) in after.items()}, trainer


@pytest.mark.parametrize(
    ("size", "new_size", "stop", "first"),
    [(2, 4, 4, None), (4, 2, 10, None), (2, 8, 16, None), (4, 2, 8, None), (2, 4, 20, "stock")],
)
def test_on_another_batch_size_each_epoch_has_all_its_samples_and_the_schedule_follows(
    t, stock, tmp_path, size, new_size, stop, first
):
    options, undisturbed = {"data": t.rows(32), "num_train_epochs": 2}, {}
    arguments = {"per_device_train_batch_size": new_size, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    oracle = t.trained(tmp_path / "stock", recording(stock, undisturbed), **options | arguments)
    sizes = (size, {}), (new_size, {})
    samples, rates, trainer = run_with_sizes(t, tmp_path / "run", sizes, stop, first and stock, **options)
    assert samples == [sample for batch, _ in undisturbed.values() for sample in batch]
    assert rates.items() <= {step: rate for (step, _), (_, rate) in undisturbed.items()}.items()
    assert trainer.state.global_step == oracle.state.global_step
    steps = [info.step for info in distckpt.list_checkpoints(tmp_path / "run")]
    assert len(steps) == len(rates) + (0 if first else stop)  # none was written over


def test_a_place_within_a_new_step_misses_no_sample(t, tmp_path, caplog):
    samples, _, _ = run_with_sizes(t, tmp_path, [(2, {}), (8, {})], 5, data=t.rows(32), num_train_epochs=1)
    assert sorted(Counter(samples).values()) == [1] * 30 + [2] * 2
    assert "come twice" in caplog.text


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("max_steps", "steps_left"), [(8, 2), (16, 4)])
def test_max_steps_counts_on_unless_it_is_scaled_with_the_batch_size(t, tmp_path, is_stream, max_steps, steps_left):
    rows = t.rows(40 if is_stream else 8)
    sizes = (4, {"max_steps": 8}), (2, {"max_steps": max_steps})
    samples, rates, trainer = run_with_sizes(t, tmp_path, sizes, 6, data=Stream(rows) if is_stream else rows)
    assert (len(rates), trainer.state.global_step) == (steps_left, max_steps)
    counts = Counter(samples).values()
    assert max(counts) == 1 if is_stream else max(counts) - min(counts) <= 1


@pytest.mark.parametrize("resume", [True, "step-00000004", "../other"])
def test_asked_to_resume_it_takes_the_new_rate_and_length_at_the_saved_step(t, stock, tmp_path, resume):
    new, expected, seen = {"learning_rate": 0.01, "num_train_epochs": 4, "weight_decay": 0.1}, {}, {}
    t.trained(tmp_path / "stock", recording(stock, expected), save_strategy="no", **new)
    t.crash_after(4, tmp_path / ("other" if resume == "../other" else "run"))
    asked = resume is True or tmp_path / "run" / resume
    trainer = t.trained(tmp_path / "run", recording(t.Trainer, seen), asked, **new)
    assert list(seen.values()) == list(expected.values())[4:]
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.1


def test_a_loss_function_with_a_parameter_that_only_the_optimizer_holds(t, stock, tmp_path):
    def options():
        model, scale = t.gpt(), torch.nn.Parameter(torch.ones(()))

        def loss(outputs, labels, **_):
            return torch.nn.functional.cross_entropy((outputs.logits * scale).flatten(0, 1), labels.flatten())

        optimizer = torch.optim.AdamW([*model.parameters(), scale], 0.05)
        return {"model": model, "trainer_arguments": {"compute_loss_func": loss, "optimizers": (optimizer, None)}}

    t.crash_after(4, tmp_path / "run", **options())
    t.assert_same_run(t.trained(tmp_path / "run", **options()), t.trained(tmp_path / "stock", stock, **options()))
