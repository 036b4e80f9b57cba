"""Runs the setup.py of the working folder up to its call of `setup`, and prints what that was given, as JSON.

torch, setuptools and every other library are stand-ins, so nothing needs to be installed. No file is changed, no
program is started and no connection is made. That guards against side effects, and not against hostile code.

Arguments: torch's version, the capabilities of the GPUs to pretend, and the folder that holds `packaging`. The programs
to pretend are the files in PATH.
"""

import builtins
import io
import json
import linecache
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partialmethod
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar, NoReturn, Self

TORCH, CAPABILITIES, LIBRARIES = sys.argv[1:]
CUDA = re.sub(r".*\+cu(\d+)(\d)", r"\1.\2", TORCH)
GPUS = [tuple(map(int, it.split("."))) for it in CAPABILITIES.split()]
ARCH_LIST = "TORCH_CUDA_ARCH_LIST"
GIVEN_LIST = os.environ.get(ARCH_LIST, "")
REPORT = os.fdopen(os.dup(1), "w")
PROGRAMS = os.listdir(os.environ["PATH"])  # noqa: PTH208
LISTS = ("install_requires", "setup_requires", "tests_require", "extras_require", "packages", "py_modules")
TEXTS = ("name", "version", "python_requires")
SIDE_EFFECTS = re.compile(
    r"socket\.|subprocess\.|ctypes\.dlopen|os\.(system|exec|fork|kill|posix_spawn|spawn|remove|rename|mkdir|rmdir"
    r"|link|symlink|truncate|chmod|chown|utime)"
)

seen: dict[str, Any] = {"variables": {}, "imports": [], "writes": False, "asks_gpu": False}


class Extension:
    def __init__(self, name: str = "", sources: Any = (), *_: Any, **options: Any) -> None:
        self.name, self.sources, self.extra_compile_args = name, sources, list[str]()
        self.include_dirs, self.library_dirs, self.libraries = list[str](), list[str](), list[str]()
        self.define_macros, self.extra_link_args = list[str](), list[str]()
        vars(self).update(options)


class Base:
    """Of a class that the setup.py derives from a stand-in, such as its own build command."""

    user_options: ClassVar[list[Any]] = []
    boolean_options = sub_commands = user_options

    @classmethod
    def with_options(cls, **_: Any) -> type[Self]:
        return cls


class StandIn(ModuleType):
    """A module, or anything in one. It is false, empty, and can be called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__config__":
            raise AttributeError(name)
        if (whole := f"{self.__name__}.{name}") in ANSWERS:
            return ANSWERS[whole]
        if name.endswith("Extension") and name != "BuildExtension":
            return Extension
        return setup if name == "setup" else StandIn(whole)

    def __call__(self, *_: Any, **__: Any) -> Self:
        return self

    def __mro_entries__(self, _: Any) -> tuple[type]:
        return (type("Derived", (Base,), {}),)

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __fspath__(self) -> str:
        return os.environ["CUDA_HOME"]

    def __add__(self, other: Any) -> Any:
        return other

    __radd__ = __add__


def capability(device: Any = None) -> tuple[int, ...]:
    seen["asks_gpu"] = True
    return GPUS[device if isinstance(device, int) else 0]


def parse_version(text: str) -> Any:
    from packaging.version import Version  # which `Libraries` finds

    return Version(text)


class TorchVersion(str):
    """As in torch, it is compared as a version, so that 2.16 comes after 2.6."""

    __hash__ = str.__hash__

    def _compared(self, how: str, other: Any) -> Any:
        text = ".".join(map(str, other)) if isinstance(other, tuple | list) else str(other)
        try:
            return getattr(parse_version(self), how)(parse_version(text))
        except ValueError:
            return getattr(str, how)(self, other)


for comparison in ("__lt__", "__le__", "__eq__", "__ge__", "__gt__"):
    setattr(TorchVersion, comparison, partialmethod(TorchVersion._compared, comparison))


ANSWERS: dict[str, Any] = {
    "torch.version.cuda": CUDA,
    "torch.torch_version.TorchVersion": TorchVersion,
    "torch._C._GLIBCXX_USE_CXX11_ABI": True,
    "torch.compiled_with_cxx11_abi": lambda: True,
    "torch.backends.cuda.is_built": lambda: True,
    "torch.cuda._is_compiled": lambda: True,
    "torch.cuda.is_available": lambda: bool(GPUS),
    "torch.cuda.device_count": lambda: len(GPUS),
    "torch.cuda.current_device": lambda: 0,
    "torch.cuda.get_arch_list": lambda: ["sm_{}{}".format(*capability(it)) for it in range(len(GPUS))],
    "torch.cuda.get_device_capability": capability,
    "torch.cuda.get_device_properties": lambda device=None: SimpleNamespace(
        major=capability(device)[0], minor=capability(device)[1], name=""
    ),
    "torch.__config__.parallel_info": lambda: "ATen parallel backend: OpenMP",
    "torch.utils.cpp_extension.CUDA_HOME": os.environ["CUDA_HOME"] if "nvcc" in PROGRAMS else None,
    "pkg_resources.parse_version": parse_version,
    "distutils.version.LooseVersion": parse_version,
    "distutils.version.StrictVersion": parse_version,
    **dict.fromkeys(f"torch.version.{it}" for it in ("hip", "xpu", "rocm")),
    **dict.fromkeys(f"torch.utils.cpp_extension.{it}_HOME" for it in ("ROCM", "HIP", "SYCL")),
}


class Libraries:
    """Finds whatever is neither Python's nor the project's."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if not isinstance(sys.modules.get(top), StandIn):
            if name == "packaging":
                return PathFinder.find_spec(name, [LIBRARIES])
            local = PathFinder.find_spec(top)
            # A folder with no __init__.py does not hide an installed library.
            is_local = local and (local.origin or top not in ("torch", "setuptools", "wheel"))
            if top != "distutils" and (name != top or top in sys.stdlib_module_names or is_local):
                return None
            seen["imports"].append(top)
        return ModuleSpec(name, cls(), is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        folder, version = os.environ["CUDA_HOME"], TorchVersion(TORCH)
        vars(module).update(__version__=version, __file__=f"{folder}/__init__.py", __path__=[folder])


class Program:
    """In place of `subprocess.Popen`. nvcc tells its version, and the other programs do nothing."""

    returncode = 0

    def __init__(self, args: Any, *_: Any, **options: Any) -> None:
        self.args, first = args, args.split()[0] if isinstance(args, str) else args[0]
        name = str(first).rpartition("/")[2]
        if name not in PROGRAMS and first != sys.executable:
            raise FileNotFoundError(2, "No such file or directory", name)
        said = f"Cuda compilation tools, release {CUDA}, V{CUDA}.0\n" if name == "nvcc" else ""
        as_text = any(options.get(key) for key in ("text", "universal_newlines", "encoding", "errors"))
        self.stdout = io.StringIO(said) if as_text else io.BytesIO(said.encode())

    def __class_getitem__(cls, _: Any) -> type[Self]:
        return cls

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def communicate(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self.stdout.read(), self.stdout.read()

    def wait(self, *_: Any, **__: Any) -> int:
        return 0

    poll = kill = wait


def watch_variables() -> None:
    """Records each variable that the project reads, with the words in quotes on that line."""
    read = type(os.environ).__getitem__

    def watched(environment: Any, name: str) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        library = frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
        if not library and frame.f_globals is not globals():
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            words = re.findall(r"""["'](\w+)["']""", line)
            seen["variables"].setdefault(name, []).extend(word for word in words if word != name)
        return read(environment, name)

    type(os.environ).__getitem__ = watched  # type: ignore[method-assign]


def prevent_side_effects() -> None:
    real_open = io.open

    def wrote(path: Any) -> None:
        if isinstance(path, str | os.PathLike):
            parts = os.path.relpath(path).split(os.sep)  # noqa: PTH206
            seen["writes"] |= parts[0] != os.pardir

    def discarding_open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if set(mode) & set("wax+"):
            wrote(file)
            file, mode = os.devnull, mode.replace("x", "w")
        return real_open(file, mode, *arguments, **options)

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        if SIDE_EFFECTS.match(event) or (writing and arguments[0] != os.devnull):
            raise RuntimeError(f"a dry run does not allow {event}")

    builtins.open = io.open = discarding_open
    tempfile.tempdir = os.environ["HOME"]  # or it would write a file to find one
    vars(subprocess).update(Popen=Program)
    vars(os).update(dict.fromkeys(("system", "remove", "unlink", "rmdir", "chmod"), lambda *_, **__: 0))
    vars(os).update(dict.fromkeys(("mkdir", "makedirs"), lambda name, *_, **__: make_folder(name)))
    vars(shutil).update(rmtree=lambda *_, **__: None)
    for module, names in ((os, "rename replace symlink"), (shutil, "copy copy2 copyfile copytree move")):
        vars(module).update(dict.fromkeys(names.split(), lambda src, dst, *_, **__: wrote(dst)))

    def make_folder(name: Any) -> None:
        if not os.access(name, os.F_OK):
            wrote(name)

    sys.addaudithook(refuse)


def texts(value: Any) -> list[str]:
    if isinstance(value, str | os.PathLike):
        return [str(value)]
    parts = value.values() if isinstance(value, dict) else value or ()
    return [text for part in parts for text in texts(part)]


def setup(**given: Any) -> NoReturn:
    extensions = [
        {
            "name": it.name,
            "sources": texts(it.sources),
            "flags": " ".join(texts(it.extra_compile_args)),
            "macros": [str(macro) for macro in it.define_macros or ()],
            "libraries": texts(it.libraries) + texts(it.extra_link_args),
        }
        for it in given.get("ext_modules") or ()
    ]
    arguments = {key: texts(given[key]) for key in LISTS if key in given}
    arguments |= {key: [given[key]] for key in TEXTS if isinstance(given.get(key), str)}
    for name, extra in dict(given.get("extras_require") or {}).items():
        if re.search("test|dev", name):
            arguments.setdefault("tests_require", []).extend(texts(extra))
    own_list = os.environb.get(ARCH_LIST.encode(), b"").decode()
    limited_api = (given.get("options") or {}).get("bdist_wheel", {}).get("py_limited_api")
    finish(
        extensions=extensions,
        arguments=arguments,
        own_list=own_list if own_list != GIVEN_LIST else "",
        is_abi3=isinstance(limited_api, str) and limited_api.startswith("cp3"),
    )


def finish(**result: Any) -> NoReturn:
    json.dump(result | seen, REPORT)
    REPORT.flush()
    os._exit(0)


def main() -> None:
    os.dup2(2, 1)
    sys.argv, sys.path[:0] = ["setup.py", "bdist_wheel"], [os.getcwd()]  # noqa: PTH109
    sys.meta_path.insert(0, Libraries)
    watch_variables()
    prevent_side_effects()
    try:
        runpy.run_path(f"{sys.path[0]}/setup.py", run_name="__main__")
    except BaseException as error:
        lacks = error.filename if isinstance(error, FileNotFoundError) else ""
        finish(error=f"{type(error).__name__}: {error}", lacks=str(lacks))
    finish(error="it does not call setup()")


if __name__ == "__main__":
    main()
