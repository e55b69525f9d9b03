"""What each format has saved opens with the same outputs.

The releases themselves wrote the files, by running `fixtures` and `kinds_of_files`: format 1 is
commit d758fe6, and format 2 is bdcd77c. `stacks_of_format_2` ran at b09bca6, which still had it.
"""

import copy
from pathlib import Path

import fixtures
import peft
import pytest
import stacks_of_format_2
import torch
import torch.distributed.checkpoint as dcp
from builders import assert_same
from fixtures import LAYERS, TOKENS, X, layer, mlp, outputs
from kinds_of_files import KINDS, behaviour
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

import bidroute
from bidroute import LagrangianComputeController, restore, set_compute, supermask

pytestmark = pytest.mark.own_device


class Saved:
    def __init__(self, folder):
        self.folder = folder
        self.states, self.outputs = torch.load(folder / "cases.pt", weights_only=True).values()

    def check(self, name, model, x=X, within=1e-4):
        assert_close(outputs(model, x), self.outputs[name], atol=within, rtol=within)


@pytest.fixture(scope="module", params=[1, 2, 3])
def saved(request):
    return Saved(Path(__file__).parent / "saved" / f"format-{request.param}-all")


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_a_layer_and_its_controller(saved, case):
    router, experts, _ = case
    for model in layer(*case), layer(router, experts):  # Given costs come with the state.
        model.load_state_dict(saved.states[str(case)])
        saved.check(str(case), model)
    if router != "own" and experts == "stacked":
        saved.check(str(case), restore(torch.nn.Sequential(mlp()), saved.states[str(case)]))
    controller = LagrangianComputeController(model)
    controller.load_state_dict(state := saved.states[f"controller {case}"])
    assert_same(controller.state_dict()["loads"], state["loads"])
    assert controller.target_compute == state["target_compute"]


def test_a_converted_state_dict_whose_dial_then_notices_changes(saved):
    model = mlp()
    model[1] = torch.nn.Sequential(model[1], torch.nn.Dropout())  # Format 1 didn't keep dropout.
    model = fixtures.converted(model, X)
    model.load_state_dict(saved.states["converted"])
    saved.check("converted", model)
    saved.check("converted", model := restore(mlp(), saved.states["converted"]))
    model[0].weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="weights have changed"):
        set_compute(model, 0.5)


@pytest.mark.parametrize("name", fixtures.FOLDERS)
def test_a_folder_and_that_model_saved_again(saved, name, tmp_path):
    model = bidroute.hf.from_pretrained(saved.folder / name)
    model.save_pretrained(tmp_path)
    if name != "by-hand":
        assert not type(model).from_pretrained(tmp_path, output_loading_info=True)[1][
            "missing_keys"
        ]
    for each in model, bidroute.hf.from_pretrained(tmp_path):
        saved.check(name, each, fixtures.FOLDERS[name][1])


def test_masks(saved):
    model = mlp()
    initial = copy.deepcopy(model.state_dict())
    supermask.apply(model, supermask.select(model, initial, 0.5), initial)
    model.load_state_dict(saved.states["masked"])
    saved.check("masked", model)
    model = supermask.load(fixtures.mask_experts(), saved.folder / "mask-experts.pt")
    saved.check("mask-experts", model)


def test_the_trainer_goes_on_to_the_same_model(saved, tmp_path):
    trainer = fixtures.trainer(tmp_path)
    trainer.train(resume_from_checkpoint=str(saved.folder / "trainer"))
    saved.check("trainer", trainer.model, TOKENS, within=5e-3)  # Its versions differ a little.


def test_lightning_goes_on_to_the_same_model(saved):
    trainer = fixtures.fit(2, saved.folder / "lightning.ckpt")
    saved.check("lightning", trainer.lightning_module.model)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_by_the_steps_in_the_docs(saved, tmp_path):
    name, model = str(LAYERS[0]), layer()
    dcp.save({"model": saved.states[name]}, checkpoint_id=tmp_path / "old")

    dcp_to_torch_save(tmp_path / "old", tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt", weights_only=True)
    model.load_state_dict(state["model"])
    dcp.save(state | {"model": model.state_dict()}, checkpoint_id=tmp_path / "new")

    state = {"model": (model := layer()).state_dict()}
    dcp.load(state, checkpoint_id=tmp_path / "new")
    model.load_state_dict(state["model"])
    saved.check(name, model)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.onnx] * name.endswith(".onnx")) for name in KINDS],
)
@pytest.mark.parametrize("version", [2, 3])
def test_each_kind_of_file_opens_with_the_same_outputs_costs_and_dial(name, version):
    folder, kind = Path(__file__).parent / "saved" / f"format-{version}-kinds", KINDS[name]
    saved = load_file(folder / "expected.safetensors")
    expected = {key.split(": ")[1]: t for key, t in saved.items() if key.startswith(f"{name}: ")}
    assert_close(behaviour(kind.load(folder / name), kind), expected, atol=1e-4, rtol=1e-4)


STACKS = Path(__file__).parent / "saved" / "format-2-stacks"


def assert_as_saved(name, actual):
    assert_close(actual, load_file(STACKS / "expected.safetensors")[name], atol=1e-4, rtol=1e-4)


def test_large_experts_with_spare_places_keep_their_stacks():
    model = bidroute.hf.from_pretrained(STACKS / "wide")
    assert_as_saved("wide", model(TOKENS.flip(1)).logits)
    assert model.get_parameter("model.layers.0.mlp.down_proj.mixture.experts.up").shape[0] == 7
    set_compute(model, 0.3)


def test_an_adapter_on_the_experts():
    base = bidroute.hf.from_pretrained(STACKS / "base")
    model = peft.PeftModel.from_pretrained(base, STACKS / "adapter")
    assert_as_saved("adapter", model(TOKENS.flip(1)).logits)


@pytest.mark.parametrize("way", ["restore", "load_state_dict"])
@pytest.mark.parametrize("stacked", [True, False])
def test_an_optimizer_goes_on_after_the_step_in_the_docs_and_else_names_it(way, stacked):
    weights, state = torch.load(STACKS / "run.pt", weights_only=True)
    if way == "restore":
        model = restore(mlp(), weights)
    else:
        (model := stacks_of_format_2.converted(mlp(), X, 5)).load_state_dict(weights)
    optimizer = torch.optim.Adam((bidroute.stack_experts(model) if stacked else model).parameters())
    optimizer.load_state_dict(state)
    if stacked:
        stacks_of_format_2.step(model, optimizer)
        assert_as_saved("run", model(X))
    else:
        with pytest.raises(RuntimeError, match="stack_experts"):
            stacks_of_format_2.step(model, optimizer)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        (
            "upcycled.pt",
            lambda: bidroute.upcycle(mlp(), [X], num_experts=4, target_compute=0.5, router="topk"),
        ),
        ("int8.pt", lambda: bidroute.quantize_experts(fixtures.converted(mlp(), X))),
    ],
)
def test_experts_in_stacks_load_into_a_model_that_has_them(name, build):
    path = STACKS.with_name("format-2-kinds") / name
    (model := build()).load_state_dict(state := torch.load(path, weights_only=True))
    assert_same(model(X), restore(mlp(), state)(X))


def test_a_fresh_upcycle_takes_an_earlier_one_whose_router_has_no_lead():
    folder = STACKS.with_name("format-2-kinds") / "llama-upcycled"
    model = bidroute.upcycle(fixtures.llama().eval(), [TOKENS], num_experts=4, target_compute=0.5)
    bidroute.hf.restore(model, folder)
    assert_same(model(TOKENS).logits, bidroute.hf.from_pretrained(folder)(TOKENS).logits)
