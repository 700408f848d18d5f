"""The installed C library, called through its own header, with NumPy on this side."""

import functools
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import cffi
import numpy as np

import bigru_rt.models
from bigru_rt._runtime import c_library_paths

PATHS = c_library_paths()
assert PATHS["c_library"], "the C library is not installed: run `pip install -e .`"
INCLUDE, LIBRARY = Path(PATHS["c_include_dir"]), Path(PATHS["c_library"])
ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "c"
PRONOUNCER = Path(bigru_rt.models.__file__).with_name("pronouncer.bigru")

HEADER = (INCLUDE / "bigru.h").read_text()
ffi = cffi.FFI()
ffi.cdef(re.sub(r"(?s)#ifdef __cplusplus.*?#endif|#(if|include|endif|define BIGRU_H)[^\n]*", "", HEADER))
lib = ffi.dlopen(str(LIBRARY))

_DTYPES = {lib.BIGRU_FLOAT32: np.float32, lib.BIGRU_INT64: np.int64}
_FINISHES = {lib.BIGRU_FINISH_EOS: "eos", lib.BIGRU_FINISH_STOP: "stop", lib.BIGRU_FINISH_LENGTH: "length"}


class Failure(Exception):
    """Its text begins with the name of the status."""


def check(status):
    if status != lib.BIGRU_OK:
        name = ffi.string(ffi.cast("bigru_status", status))
        raise Failure(f"{name}: {ffi.string(lib.bigru_last_error()).decode(errors='replace')}")


def made(kind, function, *arguments):
    """What the function leaves in its last argument, which is freed when Python drops it."""
    result = ffi.new(f"bigru_{kind}**")
    check(function(*arguments, result))
    return ffi.gc(result[0], getattr(lib, f"bigru_{kind}_free"))


def compiled(source, program, *options):
    """Builds a C99 program against the library."""
    flags = ["-std=c99", "-O2", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{INCLUDE}"]
    subprocess.run(
        ["cc", *flags, source, LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}", *options, "-o", program], check=True
    )
    return program


def copied(pointer, dtype, *shape):
    size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
    return np.frombuffer(ffi.buffer(pointer, size) if size else b"", dtype).reshape(shape).copy()


class Arguments:
    """Makes C data, and keeps it alive."""

    def __init__(self):
        self.held = []

    def new(self, kind, value):
        self.held.append(ffi.new(kind, value))
        return self.held[-1]

    def tokens(self, lists):
        return self.new("bigru_tokens[]", [(self.new("int64_t[]", list(x)), len(x)) for x in lists])

    def tensors(self, rows):
        return self.new("bigru_tensor[]", [self._tensor(np.asarray(x)) for row in rows for x in row])

    def _tensor(self, array):
        dtype = lib.BIGRU_FLOAT32 if array.dtype.kind == "f" else lib.BIGRU_INT64
        self.held.append(ffi.from_buffer(np.array(array, _DTYPES[dtype], order="C").reshape(-1)))
        return self.held[-1], dtype, array.ndim, array.shape

    def options(self, kind, given):
        settings = self.new(f"bigru_{kind}*", None)
        getattr(lib, f"bigru_{kind}_init")(settings, ffi.sizeof(f"bigru_{kind}"))
        for name, value in given.items():
            count = {"logit_bias": "logit_bias_count"}.get(name, f"{name[:-1]}_count")
            if hasattr(settings, count):
                setattr(settings, count, len(value))
            if name in ("prompts", "stops", "bad_words"):
                value = self.tokens(value)
            elif name == "eos_ids":
                value = self.tokens([value])
            elif name == "logit_bias":
                value = self.new("bigru_bias[]", [*value.items()])
            elif name == "stop_strings":
                value = self.new("char*[]", [self.new("char[]", text.encode()) for text in value])
            elif isinstance(value, str):
                value = self.new("char[]", value.encode())
            elif callable(value):
                self.held.append(value := ffi.callback(ffi.typeof(getattr(settings, name)), value))
            setattr(settings, name, value)
        return settings


def _sequences(generation):
    def read(x):
        return SimpleNamespace(
            tokens=copied(x.tokens, np.int64, x.length).tolist(),
            finish=_FINISHES[x.finish],
            score=x.score,
            logprobs=copied(x.logprobs, np.float32, x.length) if x.logprobs else None,
            attention=copied(x.attention, np.float32, x.length, x.attention_width),
        )

    count = lib.bigru_generation_count(generation)
    return [read(lib.bigru_generation_get(generation, k)) for k in range(count)]


class Model:
    """Each row is a tuple of the model's inputs."""

    def __init__(self, source, **given):
        arguments = Arguments()
        options = arguments.options("load_options", given)
        if isinstance(source, bytes):
            self.handle = made("model", lib.bigru_model_load_memory, source, len(source), options)
        else:
            self.handle = made("model", lib.bigru_model_load, bytes(source), options)
        self.info = lib.bigru_model_get_info(self.handle)

    def forward(self, rows, **options):
        arguments = Arguments()
        given = arguments.tensors(rows), len(rows), arguments.options("call_options", options)
        outputs = made("outputs", lib.bigru_forward, self.handle, *given)

        def read(row, index):
            x = lib.bigru_outputs_get(outputs, row, index)
            return copied(x.data, _DTYPES[x.dtype], *x.shape[0 : x.rank])

        names = [ffi.string(self.info.output_names[k]).decode() for k in range(self.info.output_count)]
        return [{name: read(row, k) for k, name in enumerate(names)} for row in range(len(rows))]

    def generate(self, rows, **settings):
        arguments = Arguments()
        given = arguments.tensors(rows), len(rows), arguments.options("settings", settings)
        return _sequences(made("generation", lib.bigru_generate, self.handle, *given))

    def score(self, rows, targets, prompts=None):
        arguments, logprobs = Arguments(), np.empty(sum(map(len, targets)), np.float32)
        given = arguments.tokens(prompts) if prompts else ffi.NULL, arguments.tokens(targets), ffi.NULL
        check(lib.bigru_score(self.handle, arguments.tensors(rows), len(rows), *given, floats(logprobs)))
        return logprobs

    def prefill(self, rows, **options):
        arguments = Arguments()
        given = arguments.tensors(rows), len(rows), arguments.options("call_options", options)
        return State(made("state", lib.bigru_state_new, self.handle, *given), self.info.vocabulary)

    def open(self):
        return Stream(made("stream", lib.bigru_stream_open, self.handle), self.info.stream)

    def feed(self, streams, signals, flush=False):
        """Each stream's output and summary, from one call."""
        info, feeder = self.info.stream, made("feeder", lib.bigru_feeder_new, self.handle, 2)
        rooms = [stream.room(len(signal), flush) for stream, signal in zip(streams, signals)]
        summaries = np.empty((len(streams), info.summary_width), np.float32)
        chunks = [
            (stream.handle, floats(signal), len(signal), floats(room), len(room), floats(summary), flush)
            for stream, signal, room, summary in zip(streams, signals, rooms, summaries)
        ]
        check(lib.bigru_feeder_feed(feeder, chunks := ffi.new("bigru_chunk[]", chunks), len(chunks)))
        return [room[: chunk.written] for room, chunk in zip(rooms, chunks)], summaries

    def text(self, token, opens_text=False):
        text, size = ffi.new("char**"), ffi.new("size_t*")
        check(lib.bigru_token_text(self.handle, token, opens_text, text, size))
        return ffi.buffer(text[0], size[0])[:]

    def token(self, text):
        token = ffi.new("int64_t*")
        check(lib.bigru_input_token(self.handle, text, len(text), token))
        return token[0]


floats = functools.partial(ffi.from_buffer, "float[]")


class State:
    def __init__(self, handle, vocabulary):
        self.handle, self.vocabulary = handle, vocabulary

    def fork(self, rows=ffi.NULL):
        count = 0 if rows == ffi.NULL else len(rows)
        return State(made("state", lib.bigru_state_fork, self.handle, rows, count), self.vocabulary)

    def feed(self, tokens):
        arguments = Arguments()
        check(lib.bigru_state_feed(self.handle, arguments.tokens(tokens)))

    def step(self, tokens):
        scores = np.empty((lib.bigru_state_rows(self.handle), self.vocabulary), np.float32)
        check(lib.bigru_state_step(self.handle, tokens, floats(scores)))
        return scores

    def generate(self, **settings):
        arguments = Arguments()
        generation = made(
            "generation", lib.bigru_state_generate, self.handle, arguments.options("settings", settings)
        )
        return _sequences(generation)


class Stream:
    def __init__(self, handle, info):
        self.handle, self.info = handle, info

    def room(self, frames, flush=False):
        count = lib.bigru_stream_frames_out(self.handle, frames, flush)
        return np.full((count + 1, self.info.output_width), np.nan, np.float32)

    def feed(self, signal):
        room, written = self.room(len(signal)), ffi.new("size_t*")
        check(
            lib.bigru_stream_feed(self.handle, floats(signal), len(signal), floats(room), len(room), written)
        )
        return room[: written[0]]

    def flush(self):
        room, written = self.room(0, flush=True), ffi.new("size_t*")
        check(lib.bigru_stream_flush(self.handle, floats(room), len(room), written))
        return room[: written[0]]

    def fork(self):
        return Stream(made("stream", lib.bigru_stream_fork, self.handle), self.info)

    def save(self):
        check(lib.bigru_stream_save(self.handle, ffi.NULL, 0, size := ffi.new("size_t*")))
        check(lib.bigru_stream_save(self.handle, data := ffi.new("char[]", size[0]), size[0], size))
        return ffi.buffer(data)[:]

    def restore(self, data):
        check(lib.bigru_stream_restore(self.handle, data, len(data)))
