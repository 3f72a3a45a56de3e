"""From an ExportedProgram back to a module with real collections."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

from torch import Tensor, fx, nn
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from recviz.deploy._export._config import Config, build, fill, parse
from recviz.deploy._export._operator import OPERATOR, configs_in, conform, is_batch, pool


def restore(program: ExportedProgram) -> nn.Module:
    """The model that `export` was given, with real TorchRec collections and the same state_dict.

    The weights are copies. The module can be trained, tracked and sharded; all of it but the
    collections runs as traced, in the mode that it was exported in. It takes batches ordinary or
    variable, with their keys in any order. A bare collection comes back as itself.

    Raises ValueError for a program that `export` did not write, that a newer recviz wrote, or that
    names a feature processor that is not registered. Nothing is imported or unpickled.

    Import it before `torch.export.load`, which needs its operator. Call `model.eval()` before
    exporting for serving. A config's `init_fn` is not stored. On a CPU, `DistributedModelParallel`
    initializes any model's tables again, so load a copy of the `state_dict` back into it.

    Without `restore`, `program.module()` gives the same outputs, but builds each collection at each
    call and cannot be trained. It needs the example's keys in their order, and a variable batch if
    and only if the example was one. One that is built by hand needs `keep_stride`. A
    feature-processed collection expands a variable batch first, since TorchRec's cannot take one.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"restore takes an ExportedProgram, not {type(program).__name__}. "
            "For a file, write restore(torch.export.load(path))."
        )
    configs = [parse(text) for text in dict.fromkeys(configs_in(program.graph_module))]
    if not configs:
        raise ValueError(
            "The program calls no collection that recviz.deploy.export stored. Export the model "
            "with that, or if it has no EmbeddingBagCollection, run program.module()."
        )
    state = _copy_state(program)
    root = Restored(_SharedGraph(program))
    placed: list[str] = []
    # Feature-processed first, because the model may also call the collection inside one.
    for config in sorted(configs, key=lambda config: config.processors is None):
        inside = [path for path in config.paths if _within(path, placed)]
        collection = root.get_submodule(inside[0]) if inside else _collection(config, state)
        if config.paths == [""]:
            return collection
        for path in config.paths:
            setattr(*_slot(root, path), collection)
        placed += config.paths
    buffers = set(program.graph_signature.buffers)
    for name, tensor in state.items():
        if _within(name, placed):
            continue
        owner, field = _slot(root, name)
        if isinstance(tensor, nn.Parameter):
            owner.register_parameter(field, tensor)
        elif name in program.state_dict or name in buffers:
            owner.register_buffer(field, tensor, persistent=name in program.state_dict)
        else:
            setattr(owner, field, tensor)
    _put_in_order(root, [*program.graph_signature.parameters, *state])
    return root


class Restored(nn.Module):
    """Runs a program's graph, with its own submodules in the place of the operators."""

    def __init__(self, graph: _SharedGraph) -> None:
        super().__init__()
        self._recviz_graph = graph

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._recviz_graph.run(self, args, kwargs)


class _SharedGraph:
    """All of a program but its weights. It never changes, so copies of a module share it."""

    def __init__(self, program: ExportedProgram) -> None:
        self._module, self._signature = program.graph_module, program.graph_signature
        self._ranges, self._call = program.range_constraints, program.call_spec
        nodes = zip(
            program.graph.find_nodes(op="placeholder"), self._signature.input_specs, strict=True
        )
        self._inputs = [node for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
        leaves = [node.meta.get("val") for node in self._inputs]
        self._example = pytree.tree_unflatten(leaves, self._call.in_spec)
        signature = program.module_call_graph[0].signature
        self._names = (signature and signature.forward_arg_names) or []

    def __deepcopy__(self, memo: dict[int, Any]) -> _SharedGraph:
        return self

    def run(self, owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = iter(self._flatten(args, kwargs))
        # Looked up at each call: sharding replaces modules, and leaves some of the names unused.
        inputs = [
            next(given) if spec.kind == InputKind.USER_INPUT else _find(owner, spec.target)
            for spec in self._signature.input_specs
        ]
        results, outputs = _run(self._module, owner, *inputs), []
        for spec, result in zip(self._signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(result)
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                names = [item.arg.name for item in self._signature.input_specs]
                inputs[names.index(str(spec.target))].copy_(result)
            else:  # A mutation of the model's state, which run_decompositions() makes an output.
                _find(owner, spec.target).data.copy_(result.detach())
        return pytree.tree_unflatten(outputs, self._call.out_spec)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        positional, keywords = self._example
        names = self._names[: len(positional)]
        args += tuple(kwargs.pop(name) for name in names[len(args) :] if name in kwargs)
        if len(args) != len(positional) or kwargs.keys() != keywords.keys():
            raise TypeError(
                f"The program was exported with {len(positional)} positional arguments and the "
                f"keywords {list(keywords)}, but got {len(args)} and {list(kwargs)}."
            )
        inputs = pytree.tree_map(conform, self._example, (args, kwargs), is_leaf=is_batch)
        with_paths, _ = pytree.tree_flatten_with_path(inputs)
        _check_input_constraints_for_graph(self._inputs, with_paths, self._ranges)
        return [leaf for _, leaf in with_paths]


class _Interpreter(fx.Interpreter):
    owner: nn.Module

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not OPERATOR:
            return target(*args, **kwargs)
        config, _state, *batch = args
        return pool(self.owner.get_submodule(parse(config).paths[0]), config, *batch, **kwargs)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = self.fetch_attr(target)
        # The body of a `no_grad` or `autocast` block is a graph of its own.
        return partial(_run, value, self.owner) if isinstance(value, fx.GraphModule) else value


def _run(graph: fx.GraphModule, owner: nn.Module, *inputs: Any) -> Any:
    interpreter = _Interpreter(graph)
    interpreter.owner, interpreter.extra_traceback = owner, False
    return interpreter.run(*inputs, enable_io_processing=False)


def _copy_state(program: ExportedProgram) -> dict[str, Any]:
    """Copies of the program's tensors by name, with tied ones still tied."""
    copies: dict[Any, Tensor] = {}
    state = {**program.state_dict, **program.constants}
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            # Loading makes a new tensor for each name, on one storage.
            view = (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, type(tensor))
            if (key := (*view, tensor.stride())) not in copies:
                copies[key] = tensor.detach().clone()
                if isinstance(tensor, nn.Parameter):
                    copies[key] = nn.Parameter(copies[key], tensor.requires_grad)
            state[name] = copies[key]
    return state


def _collection(config: Config, state: dict[str, Any]) -> nn.Module:
    collection = build(config)
    tensors = []
    for name, shape in config.state.items():
        names = [f"{path}.{name}".lstrip(".") for path in config.paths]
        tensor = next((state[full] for full in names if full in state), None)
        if tensor is None or list(tensor.shape) != shape:
            raise ValueError(
                f"The program has no {names[0]!r} of shape {tuple(shape)}, which its metadata "
                "names. Export the model again."
            )
        tensors.append(tensor)
    fill(collection, config, tensors)
    return collection


def _within(name: str, paths: list[str]) -> bool:
    return any(name.startswith(f"{path}.") for path in paths)


def _slot(root: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds a dotted name, made if need be, and the name's last part."""
    *parents, field = name.split(".")
    for part in parents:
        if part not in root._modules:
            root.add_module(part, nn.Module())
        root = root.get_submodule(part)
    return root, field


def _put_in_order(root: nn.Module, names: list[str]) -> None:
    """An optimizer's state is matched to parameters by position, so keep the original's order."""
    first: dict[str, int] = {}
    for index, name in enumerate(names):
        while name := name.rpartition(".")[0]:
            first.setdefault(name, index)
    for path, module in list(root.named_modules()):
        if type(module) in (Restored, nn.Module):
            places = {
                child: first.get(f"{path}.{child}".lstrip("."), 0) for child in module._modules
            }
            module._modules = {
                child: module._modules[child] for child in sorted(places, key=places.__getitem__)
            }


def _find(owner: Any, name: str | None) -> Any:
    return reduce(lambda held, part: getattr(held, part, None), str(name).split("."), owner)
