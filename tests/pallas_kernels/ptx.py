"""Runs the PTX of a kernel for Ampere in NumPy, by NVIDIA's description of each instruction.

Unlike Pallas's interpreter, it sees inline PTX, layouts and addresses. Warps run one at a time between barriers, and
what `cp.async` copies is NaN until it is waited for, so that most races show.
"""

import itertools
import operator
import re

import ml_dtypes
import numpy as np

FLOATS = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
with np.errstate(invalid="ignore"):  # Converted in one of XLA's callbacks, a subnormal would become 0.
    HALVES = {kind: np.arange(2**16, dtype="u2").view(FLOATS[kind]).astype(np.float64) for kind in ("f16", "bf16")}
LANES = np.arange(32)
# An address's highest bits count the buffers, of which the first is shared memory.
BUFFER = 40
U64 = np.uint64

OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": np.minimum, "max": np.maximum},
    "copysign": lambda sign, size: np.copysign(size, sign),
    **dict.fromkeys(("mad", "fma"), lambda a, b, c: a * b + c),
    **{"div": operator.truediv, "rcp": np.reciprocal, "ex2": np.exp2, "lg2": np.log2, "rsqrt": lambda a: a**-0.5},
}


def width(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0])


def decode(bits, kind):
    if kind in HALVES:
        return HALVES[kind][bits.astype("u2")]
    if kind in FLOATS:
        return bits.astype(f"u{width(kind) // 8}").view(FLOATS[kind]).astype(np.float64)
    unused = 64 - width(kind)
    return (bits << U64(unused)).view(np.int64 if kind[0] == "s" else U64) >> unused


def encode(values, kind):
    if kind in FLOATS:
        return values.astype(FLOATS[kind]).view(f"u{width(kind) // 8}").astype(U64)
    return decode(values.astype(np.int64).view(U64), kind).view(U64)


def parse(ptx):
    """Each instruction's guard, the parts of its name, and its operands. Then where the labels point."""
    body = ptx[ptx.index("{", ptx.index(".entry")) + 1 :]
    body = re.sub(r"//.*|\.loc\s.*", "", body[: body.index("\n}")])
    program, labels = [], {}
    for statement in re.sub(r"(\$\w+):", r"\1:;", body).split(";"):
        statement = statement.strip("{ \t\n").lstrip("}{ \t\n")
        if statement.endswith(":"):
            labels[statement[:-1]] = len(program)
        elif statement and not statement.startswith("."):
            guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
            operands = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
            program.append((guard, name.split("."), [re.findall(r"[^{},\s]+", each) for each in operands]))
    return program, labels


class Warp:
    def __init__(self, memory, block, index):
        self.memory, self.groups, self.copies = memory, [], []
        self.registers = {f"%ctaid.{axis}": np.full(32, at, U64) for axis, at in zip("xyz", block, strict=False)}
        self.registers |= {"%tid.x": (32 * index + LANES).astype(U64), "%laneid": LANES.astype(U64)}

    def run(self, program, labels):
        """Yields each barrier's operands. Of lanes that have parted, those furthest behind go first."""
        counters = np.zeros(32, int)
        while (at := counters.min()) < len(program):
            guard, name, operands = program[at]
            self.active = counters == at
            counters += self.active
            if guard:
                self.active &= (self.get(guard.lstrip("!")) & U64(1) == 1) != guard.startswith("!")
            if name[0] in ("bra", "ret"):
                counters[self.active] = labels[operands[0][0]] if operands else len(program)
            elif name[0] == "bar":
                yield [int(self.get(each[0])[0]) for each in operands]
            elif self.active.any():
                getattr(self, name[0], self.arithmetic)(name, *operands)

    def get(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if operand[0] == "%":  # LLVM leaves some unset, where their value cannot matter
            return np.full(32, 2**64 - 1, U64)
        value = 0 if "shmem" in operand else int(operand.replace("0f", "0x", operand[:2] == "0f").rstrip("U"), 0)
        return np.full(32, value % 2**64, U64)

    def put(self, name, bits):
        self.registers[name] = (
            bits if self.active.all() else np.where(self.active, bits, self.registers.get(name, bits))
        )

    def place(self, operand, size):
        """The buffer, and each active lane's bytes in it."""
        base, _, offset = operand[0].strip("[]").partition("+")
        addresses = self.get(base).view(np.int64)[self.active] + int(offset or 0)
        assert not (addresses % size).any(), "a misaligned access"
        return self.memory[addresses[0] >> BUFFER], (addresses - (addresses[0] >> BUFFER << BUFFER))[
            :, None
        ] + np.arange(size)

    def ld(self, name, results, address):
        if name[1].startswith("param"):
            index = int(re.search(r"param_(\d+)", address[0])[1])
            return self.put(results[0], np.full(32, index + 1 << BUFFER, U64))
        size = width(name[-1]) // 8
        buffer, places = self.place(address, size * len(results))
        loaded = np.zeros((32, len(results)), U64)
        loaded[self.active] = buffer[places].view(f"u{size}")
        for result, bits in zip(results, loaded.T, strict=True):
            self.put(result, encode(bits, name[-1]) if name[-1][0] == "s" else bits)

    def st(self, name, address, values):
        size = width(name[-1]) // 8
        buffer, places = self.place(address, size * len(values))
        buffer[places] = np.stack([self.get(each) for each in values], 1)[self.active].astype(f"u{size}").view(np.uint8)

    def cp(self, name, *operands):
        if name[2] == "commit_group":
            self.groups, self.copies = [*self.groups, self.copies], []
        elif name[2] == "wait_group":
            while len(self.groups) > int(operands[0][0]):
                for places, copied in self.groups.pop(0):
                    self.memory[0][places] = copied
        else:
            (shared, to), (source, places) = (self.place(each, int(operands[2][0])) for each in operands[:2])
            shared[to] = 0xFF
            self.copies.append((to, source[places]))

    def ldmatrix(self, name, results, address):
        buffer, places = self.place(address, 16)
        for result, matrix in zip(results, buffer[places].view(np.uint16).reshape(4, 8, 8), strict=False):
            self.put(result, (matrix.T if "trans" in name else matrix).ravel().view(np.uint32).astype(U64))

    def mma(self, name, results, a, b, c):
        """Each register holds a part of an 8 x 8 matrix: lane l has row l // 4, and two columns from 2 * (l % 4)."""
        assert "m16n8k16" in name

        def parts(registers):
            return [
                decode(self.get(each).astype(np.uint32).view(np.uint16), name[-2]).reshape(8, 8) for each in registers
            ]

        a, sums = parts(a), np.stack([decode(self.get(each), "f32") for each in c]).reshape(2, 2, 32)
        product = np.block([[a[0], a[2]], [a[1], a[3]]]) @ np.hstack(parts(b)).T
        for result, values in zip(
            results, (sums + product.reshape(2, 32, 2).swapaxes(1, 2)).reshape(4, 32), strict=True
        ):
            self.put(result, encode(values, "f32"))

    def shfl(self, name, result, value, lane, *_):
        other = (self.get(lane[0]) & U64(31)).astype(int)
        self.put(result[0].partition("|")[0], self.get(value[0])[{"bfly": LANES ^ other, "idx": other}[name[2]]])

    def redux(self, name, result, value, _):
        total = {"add": np.sum, "max": np.max}[name[2]](decode(self.get(value[0]), name[-1]))
        self.put(result[0], encode(np.full(32, total), name[-1]))

    def mov(self, name, results, values):
        size = width(name[-1]) // max(len(results), len(values))
        whole = sum(decode(self.get(each), f"b{size * len(results)}") << U64(size * i) for i, each in enumerate(values))
        for index, result in enumerate(results):
            self.put(result, decode(whole >> U64(size * index), f"b{size * len(values)}"))

    cvta = mov

    def cvt(self, name, result, *values):
        to, size = name[-2].removesuffix("x2"), width(name[-2])
        rounded = np.rint if "rni" in name else np.asarray
        converted = (encode(rounded(decode(self.get(each[0]), name[-1])), to) for each in reversed(values))
        self.put(result[0], sum(each << U64(size * index) for index, each in enumerate(converted)))

    def selp(self, name, result, a, b, choice):
        self.put(result[0], np.where(self.get(choice[0]) & U64(1), self.get(a[0]), self.get(b[0])))

    def setp(self, name, result, a, b, *other):
        a, b = (decode(self.get(each[0]), name[-1]) for each in (a, b))
        holds = OPERATIONS[name[1][:2]](a, b) | (len(name[1]) == 3 and np.isnan(a + b))
        holds = OPERATIONS[name[2]](holds, self.get(other[0][0]) & U64(1) == 1) if other else holds
        self.put(result[0], holds.astype(U64))

    def prmt(self, name, result, a, b, selector):
        assert len(name) == 2
        source, bits = decode(self.get(a[0]), "b32") | self.get(b[0]) << U64(32), np.zeros(32, U64)
        for index in range(4):
            choice = self.get(selector[0]) >> U64(4 * index)
            byte = source >> (choice & U64(7)) * U64(8) & U64(255)
            bits |= np.where(choice & U64(8), (byte >> U64(7)) * U64(255), byte) << U64(8 * index)
        self.put(result[0], bits)

    def lop3(self, name, result, *operands):
        (a, b, c), table, bits = (self.get(each[0]) for each in operands[:3]), int(operands[3][0], 0), np.zeros(32, U64)
        for row in (row for row in range(8) if table >> row & 1):
            bits |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        self.put(result[0], decode(bits, "b32"))

    def dp4a(self, name, result, a, b, c):
        assert name[1:] == ["u32", "u32"]
        terms = (
            decode(self.get(a[0]) >> U64(at), "u8") * decode(self.get(b[0]) >> U64(at), "u8") for at in (0, 8, 16, 24)
        )
        self.put(result[0], encode(sum(terms) + self.get(c[0]), "u32"))

    def bfe(self, name, result, value, start, length):
        self.put(result[0], decode(self.get(value[0]) >> self.get(start[0]), name[-1][0] + length[0]).view(U64))

    def arithmetic(self, name, result, *operands):
        kind, operation, values = name[-1].removesuffix("x2"), name[0], [self.get(each[0]) for each in operands]
        if name[-1].endswith("x2"):
            low, high = (OPERATIONS[operation](*(decode(each >> U64(at), kind) for each in values)) for at in (0, 16))
            return self.put(result[0], encode(low, kind) | encode(high, kind) << U64(16))
        numbers = [decode(each, kind) for each in values]
        if operation in ("shl", "shr"):
            count = np.minimum(decode(values[1], "u32"), 64).astype(numbers[0].dtype)
            value = numbers[0] << count if operation == "shl" else numbers[0] >> count
        elif "wide" in name:
            value, kind = numbers[0] * numbers[1] + sum(each.view(numbers[0].dtype) for each in values[2:]), "b64"
        else:
            value = OPERATIONS[operation](*numbers)
        self.put(result[0], encode(value >> width(kind) if "hi" in name else value, kind))


def run(ptx, grid, threads, buffers, shared_bytes):
    """Changes the `buffers`, which are the kernel's parameters."""
    program, labels = parse(ptx)
    for block in itertools.product(*map(range, grid)):
        memory = [np.full(shared_bytes, 0xFF, np.uint8), *(each.reshape(-1).view(np.uint8) for each in buffers)]
        free, waiting = [Warp(memory, block, index).run(program, labels) for index in range(threads // 32)], {}
        with np.errstate(all="ignore"):
            while free:
                if barrier := next(warp := free.pop(0), None):
                    number, count = (*barrier, threads)[:2]
                    waiting[number] = [*waiting.get(number, ()), warp]
                    if 32 * len(waiting[number]) == count:
                        free[:0] = waiting.pop(number)
        assert not waiting, "a barrier is never met"
