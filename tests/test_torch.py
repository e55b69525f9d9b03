"""What each private name in `bidroute._torch` means, and that no other module uses one."""

import ast
import ctypes
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.modeling_outputs import BaseModelOutput

import bidroute
from bidroute import _torch
from bidroute._utils.passes import recomputing

pytestmark = pytest.mark.own_device
SOURCE = Path(bidroute.__file__).parent
NAMED_TUPLES = {"_asdict", "_fields", "_replace"}
# Private names that are not torch's, by the one file that uses each.
OF_OTHER_LIBRARIES = {
    "_utils/threads.py": {"_context"},
    "routes/gates/interface.py": {"_apply_gate", "_experts_implementation"},
    "runtimes/decoder_trace.py": {"_attn_implementation"},
    "hf/frontends.py": {"_batch_size", "_preprocess_params", "_postprocess_params"},
    "hf/loader.py": {"_keys_to_ignore_on_save"},
    "hf/wrappers.py": {"_load_with_module_classes"},
    "onnx/settings.py": {"_DEFAULT_REWRITE_RULES"},
}


def private(names):
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            yield from (each.name for each in node.body if isinstance(each, ast.FunctionDef))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (getattr(node.value, "id", None) == "self")


def used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}" for each in node.names]
            yield from (
                part for p in paths if not p.startswith("bidroute") for part in p.split(".")
            )


def test_no_other_module_uses_or_overrides_a_private_name_of_torch():
    trees = {
        path.relative_to(SOURCE).as_posix(): ast.parse(path.read_bytes())
        for path in SOURCE.rglob("*.py")
    }
    hooks = {"_before_loading", "_after_saving", "_after_moving", "_derived"}
    del trees["_torch.py"]
    ours = private(name for tree in trees.values() for name in defined_in(tree)) | hooks
    assert ours & {*dir(nn.Module()), *dir(torch.Tensor)} == set()
    foreign = {name: private(used_in(tree)) - ours - NAMED_TUPLES for name, tree in trees.items()}
    assert {name: found for name, found in foreign.items() if found} == OF_OTHER_LIBRARIES
    for tree in trees.values():  # Our own names may be torch's too.
        chains = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        assert not [c for c in chains if re.fullmatch(r"torch[.\w]+", c) and private(c.split("."))]


def test_trees_reach_into_the_outputs_of_transformers():
    tree = [BaseModelOutput(last_hidden_state=torch.ones(1)), "text"]
    assert _torch.tree_leaves(tree) == [1, "text"]
    assert _torch.tree_map_only(torch.Tensor, torch.neg, tree)[0].last_hidden_state == -1
    assert _torch.tree_map(str, (1, [2])) == ("1", ["2"])
    ((path, leaf),) = _torch.tree_leaves_with_path({"a": [3]})
    assert (_torch.keystr(path), leaf) == ("['a'][0]", 3)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.function(self, x)


def exported(function):
    shapes = [{0: torch.export.Dim.AUTO}]
    return torch.export.export(Calling(function), (torch.ones(6),), dynamic_shapes=shapes)


def test_an_assumption_settles_a_branch_on_a_size_that_depends_on_the_data():
    def function(_, x):
        rows = x.nonzero()
        _torch.assume(rows.shape[0] >= 2)
        return rows if rows.shape[0] >= 2 else None

    assert len(exported(function).module()(torch.ones(4))) == 4


def test_a_check_on_the_device_raises_also_in_a_graph():
    def function(_, x):
        _torch.assert_on_device(x.sum() > 0, "not positive")
        return x + 1

    program = exported(function).module()
    assert program(torch.ones(3)).sum() == 6
    with pytest.raises(RuntimeError, match="not positive"):
        program(-torch.ones(3))


def test_an_export_shows_its_real_parameters_and_lets_them_be_read():
    seen = []

    def function(module, x):
        real = _torch.real_tensor(module.weight)
        with _torch.outside_the_export():
            seen.append((real * 3).tolist())
        return x * 2

    graph = exported(function).graph
    assert seen[0] == [3, 3]
    assert len([node for node in graph.nodes if node.op == "call_function"]) == 1
    assert _torch.real_tensor(torch.ones(1)) is None


def test_an_export_keeps_the_branches_that_it_took_on_a_size():
    program = exported(lambda _, x: x + 1 if x.shape[0] % 5 != 0 else x)
    (size,) = next(n for n in program.graph.nodes if n.name == "x").meta["val"].shape
    symbol, rules = _torch.symbol_of(size), _torch.assumptions_beside(size)
    assert [all(rule.xreplace({symbol: n}) for rule in rules) for n in (9, 10)] == [True, False]
    assert _torch.symbol_of(6) is _torch.symbol_of(size + 1) is None


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.overloadpacket)
        return function(*args, **kwargs or {})


def test_the_products_are_those_that_torch_runs_and_does_not_count():
    a, b, ends = torch.ones(32, 8), torch.ones(1, 8, 8), torch.tensor([32], dtype=torch.int32)
    with FlopCounterMode(display=False) as counter, Operators() as operators:
        F.grouped_mm(a, b, offs=ends)
        assert _torch.INT8_PRODUCT(a.char(), b[0].char()).unique() == 8
    assert _torch.GROUPED_PRODUCT in operators.seen
    assert counter.get_total_flops() == 0  # Once it counts them, our formulas can go.


def test_a_dispatch_mode_shows_and_can_be_stepped_out_of():
    x = torch.ones(1)
    assert not _torch.in_dispatch_mode()
    with Operators() as operators:
        assert _torch.in_dispatch_mode()
        with _torch.without_dispatch_modes():
            x.sin()
        x.cos()
    assert operators.seen == [torch.ops.aten.cos]


def test_every_transform_shows():
    seen = []

    def function(x):
        seen.append(_torch.transformed())
        return x.sum()

    for run in function, torch.func.grad(function), torch.func.vmap(function):
        run(torch.ones(2))
    with forward_ad.dual_level():
        function(torch.ones(2))
    assert seen == [False, True, True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="Only there is torch sure to have OpenMP")
def test_the_native_library_leads_to_torchs_own_openmp(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    library = ctypes.CDLL(_torch.NATIVE_LIBRARY)
    torch.set_num_threads(3)
    assert library.omp_get_max_threads() == 3
    assert library.GOMP_parallel


def test_a_module_takes_part_in_saving_loading_and_moving_also_as_a_child():
    class Doubling(_torch.Module):
        def _after_saving(self, state, prefix):
            state[f"{prefix}value"] = 2 * state[f"{prefix}value"]

        def _before_loading(self, state, prefix):
            state[f"{prefix}value"] = state[f"{prefix}value"] + 1

        def _after_moving(self, before):
            self.moved = before["value"].dtype, self.value.dtype

    model = nn.Sequential(child := Doubling())
    child.register_buffer("value", torch.tensor(3.0))
    model.load_state_dict(state := model.state_dict())
    assert (state["0.value"], child.value) == (6, 7)
    assert model.half()[0].moved == (torch.float32, torch.float16)


def test_the_tables_of_a_module_are_live_and_keep_empty_places():
    model = nn.Sequential(linear := nn.Linear(1, 1, bias=False), linear)
    assert _torch.children_of(model) == {"0": linear, "1": linear}
    _torch.children_of(model)["2"] = linear
    assert len(model) == 3
    assert _torch.parameters_of(linear) == {"weight": linear.weight, "bias": None}


def test_hooks_show_until_they_are_removed():
    module = nn.Identity()

    def hooks():
        return [bool(_torch.hooks_of(module, before=before)) for before in (True, False)]

    with module.register_forward_pre_hook(print):
        assert hooks() == [True, False]
    with module.register_forward_hook(print):
        assert hooks() == [False, True]
    assert hooks() == [False, False]


def test_unwrapped_names_are_those_of_the_state_dict():
    model = nn.Sequential(checkpoint_wrapper(nn.Sequential(nn.Linear(1, 1, bias=False))))
    ((name, _),) = model.named_parameters()
    assert name != _torch.unwrapped_name(name) == next(iter(model.state_dict()))
    assert _torch.unwrapped_name(f"{FSDP_WRAPPED_MODULE}.a.{FSDP_WRAPPED_MODULE}") == "a"


def test_ddp_shows_only_during_its_forward(request):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    wrapper = nn.parallel.DistributedDataParallel(Calling(lambda *_: _torch.running_ddp()))
    assert wrapper(torch.ones(1)) is wrapper
    assert _torch.running_ddp() is None


def test_the_version_counts_writes_also_through_a_view():
    x = torch.ones(2)
    before = _torch.version_of(x)
    x.neg()
    x[:1].neg_()
    assert _torch.version_of(x) == before + 1


def test_a_compiled_checkpoint_allows_an_effect_only_if_asked():
    notes = []

    def noting(x):
        notes.append(x)
        return notes.pop().sin()

    def run(function):
        torch.compiler.reset()
        step = lambda x: checkpoint(function, x, use_reentrant=False)  # noqa: E731
        return torch.compile(step, fullgraph=True, backend="eager")(torch.zeros(1).requires_grad_())

    assert run(lambda x: _torch.allowing_side_effects(noting, x)) == 0
    assert _torch.compiler_loaded()
    with pytest.raises(RuntimeError, match=r"(?i)side effect|mutat"):
        run(noting)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoints_second_pass_finds_the_object_of_its_first(reentrant):
    passes = []

    def function(x):
        first, second = _torch.checkpoints_in_first_pass(), _torch.checkpoint_in_second_pass()
        passes.append((first, second, recomputing(), _torch.backward_id()))
        assert recomputing() or _torch.in_checkpoint(torch.is_grad_enabled())
        return x.sin()

    y = checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    y.backward(retain_graph=True)
    y.backward()
    ((own,), none, again, _), *reruns = passes
    assert (none, again) == (None, False)
    assert [each[:3] for each in reruns] == [([], own, True)] * 2
    assert reruns[0][3] != reruns[1][3]
    assert not _torch.is_compiled_graph(own)


def test_nested_checkpoints_all_show_and_other_passes_are_in_none():
    seen = []

    def function(x):
        inside = _torch.in_checkpoint(torch.is_grad_enabled())
        seen.append((len(_torch.checkpoints_in_first_pass()), inside))
        return x.sin()

    x, wrap = torch.ones(1, requires_grad=True), partial(checkpoint, use_reentrant=False)
    wrap(partial(wrap, function), x)
    function(x)
    with torch.autograd.graph.save_on_cpu():
        function(x)
    with torch.no_grad():
        function(x)
        checkpoint(function, x, use_reentrant=True)  # No backward pass will follow.
    assert seen == [(2, True), (0, False), (0, False), (0, False), (1, False)]


def test_a_compiled_graph_is_known_by_its_node():
    y = torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(1, requires_grad=True))
    assert _torch.is_compiled_graph(y.grad_fn)


def test_hooks_on_all_modules_and_on_gradients_show_too():
    with nn.modules.module.register_module_forward_hook(print):
        assert list(_torch.hooks_of(None, before=False).values()) == [print]
    with (module := nn.Identity()).register_full_backward_hook(print):
        assert _torch.backward_hooks_of(module) == [print]


@pytest.mark.parametrize("owner", ["torch", "numpy", "a file"])
def test_every_write_to_a_storage_shows_and_a_read_does_not(owner, tmp_path):
    weight = torch.ones(8)
    if owner == "a file":
        torch.save(weight, tmp_path / "weight.pt")
        weight = torch.load(tmp_path / "weight.pt", mmap=True)
    array = weight.numpy() if owner == "numpy" else weight.clone().numpy()
    view = weight[2:]
    for write in (lambda: weight.data.add_(1), view[:1].neg_, weight.numpy):
        _torch.await_writes(weight)
        assert (weight @ weight).item() > 0
        assert _torch.is_unwritten(weight)
        write()
        assert not _torch.is_unwritten(weight)
    assert weight.tolist() == [2, 2, -2, 2, 2, 2, 2, 2]
    assert array.tolist() == (weight.tolist() if owner == "numpy" else [1] * 8)


def test_the_table_of_buffers_is_the_modules_own():
    norm = nn.BatchNorm1d(2)
    table, norm.running_mean = _torch.buffers_of(norm), torch.ones(2)
    assert table["running_mean"] is norm.running_mean


def test_a_flat_tree_becomes_the_same_output_again():
    leaves, spec = _torch.tree_flatten(BaseModelOutput(last_hidden_state=torch.ones(1)))
    assert spec.unflatten(leaves).last_hidden_state == 1
