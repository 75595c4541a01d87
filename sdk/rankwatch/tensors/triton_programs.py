"""The GPU kernel, in Triton. `scan` reads each chunk of each tensor once, and `join` adds up a tensor's rows.

The method is that of c/scan.h: running sums in place of multiplications, and float32 within a chunk unless
the result shows that it did not hold. There are no atomics, so equal bits give equal figures.

A table has a line (address, count, first chunk) for each tensor, and one more for the end of the chunks.
A row is count, nans, infs, zeros, S0, S1, S2, X, and then min, max, sum and squares as float64.
"""

import triton
import triton.language as tl

ROW = tl.constexpr(12)
# With more loads, c of a 16-bit word would overflow its 32 bits.
LOADS_PER_CHUNK = tl.constexpr(64)
ALIGNMENT = tl.constexpr(16)
# Loads in flight at once, which is what fills the memory bus.
_UNROLL = tl.constexpr(4)
_INF = tl.constexpr(float("inf"))
# Beside a total this large, squares too small for float32 are lost in the rounding anyway.
_SMALLEST_SOUND_SQUARES = tl.constexpr(2.0**-90)


@triton.jit
def _small_float(word: tl.tensor, is_nan: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """By its bits, since only some GPUs have each of these formats."""
    bits = (word & 0x80) << 24 | (word & 0x7F) << (23 - MANTISSA) | is_nan.to(tl.uint32) * 0x7FC00000
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def _value(word: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Of the element in the low bits of each uint32, or in each uint64."""
    if FORMAT == "float32":
        return word.to(tl.float32, bitcast=True)
    elif FORMAT == "bfloat16":  # noqa: RET505 (older Triton compiles what follows a return)
        return (word << 16).to(tl.float32, bitcast=True)
    elif FORMAT == "float16":
        return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORMAT == "float8_e5m2":
        return (word << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORMAT == "float8_e4m3fn":
        return _small_float(word, (word & 0x7F) == 0x7F, 3, 7)
    elif FORMAT == "float8_e4m3fnuz":
        return _small_float(word, word == 0x80, 3, 8)
    elif FORMAT == "float8_e5m2fnuz":
        return _small_float(word, word == 0x80, 2, 16)
    elif FORMAT == "float8_e8m0fnu":
        # 0 stands for 2^-127, and 255 for NaN: both need the top bit of the mantissa.
        is_edge = (word == 0) | (word == 0xFF)
        return (word << 23 | is_edge.to(tl.uint32) << 22).to(tl.float32, bitcast=True)
    elif FORMAT == "int8":
        return word.to(tl.int8).to(tl.float32)
    elif FORMAT == "int16":
        return word.to(tl.int16).to(tl.float32)
    elif FORMAT == "int32":
        return word.to(tl.int32).to(tl.float64)
    elif FORMAT == "int64":
        return word.to(tl.int64).to(tl.float64)
    elif FORMAT == "bool":
        return (word != 0).to(tl.float32)
    elif FORMAT == "uint8" or FORMAT == "uint16":
        return word.to(tl.float32)
    else:
        return word.to(tl.float64)


@triton.jit
def _store_counts(
    row: tl.tensor, count: tl.tensor, nans: tl.tensor, infs: tl.tensor, zeros: tl.tensor
) -> None:
    """Here and in the next two, each field is a vector whose lanes are yet to be reduced."""
    tl.store(row, tl.sum(count, 0).to(tl.int64))
    tl.store(row + 1, tl.sum(nans, 0).to(tl.int64))
    tl.store(row + 2, tl.sum(infs, 0).to(tl.int64))
    tl.store(row + 3, tl.sum(zeros, 0).to(tl.int64))


@triton.jit
def _store_fingerprint(
    row: tl.tensor, s0: tl.tensor, s1: tl.tensor, s2: tl.tensor, parity: tl.tensor
) -> None:
    tl.store(row + 4, tl.sum(s0, 0))
    tl.store(row + 5, tl.sum(s1, 0))
    tl.store(row + 6, tl.sum(s2, 0))
    tl.store(row + 7, tl.xor_sum(parity, 0).to(tl.int64))


@triton.jit
def _store_values(
    row: tl.tensor, low: tl.tensor, high: tl.tensor, total: tl.tensor, squares: tl.tensor
) -> None:
    floats = row.to(tl.pointer_type(tl.float64)) + 8
    tl.store(floats, tl.min(low, 0).to(tl.float64))
    tl.store(floats + 1, tl.max(high, 0).to(tl.float64))
    tl.store(floats + 2, tl.sum(total.to(tl.float64), 0))
    tl.store(floats + 3, tl.sum(squares.to(tl.float64), 0))


@triton.jit
def _weighted(a: tl.tensor, b: tl.tensor, c: tl.tensor, end: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """S0, S1 and S2 from running sums, in which the word with weight k is at position end - k·WIDTH."""
    a, b, c = a.to(tl.int64), b.to(tl.int64), c.to(tl.int64)
    s1 = end * a - WIDTH * b
    return a, s1, end * (s1 - WIDTH * b) + WIDTH * WIDTH * (2 * c - b)


@triton.jit
def _scan_quickly(
    row: tl.tensor,
    address: tl.tensor,
    start: tl.tensor,
    rounds: tl.tensor,
    FORMAT: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Whole, aligned loads without masks. Returns the elements that `row` holds: none if float32 failed."""
    PER_LANE: tl.constexpr = 1 if FORMAT == "float32" else 2
    WIDTH: tl.constexpr = LANES * PER_LANE
    lanes = tl.arange(0, LANES)
    tl.device_assert(address % ALIGNMENT == 0, "unaligned load")
    words = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), ALIGNMENT)
    a = tl.zeros([LANES], tl.int64 if FORMAT == "float32" else tl.uint32)
    b, c, upper_a, upper_b, upper_c = a, a, a, a, a
    parity, zeros = tl.zeros([LANES], tl.uint32), tl.zeros([LANES], tl.int32)
    low, high = tl.full([LANES], _INF, tl.float32), tl.full([LANES], -_INF, tl.float32)
    total, squares = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    for index in range(rounds):
        for load in tl.static_range(_UNROLL):
            bits = tl.load(words + (index * _UNROLL + load) * LANES + lanes, eviction_policy="evict_first")
            parity ^= bits
            # Two 16-bit words are summed as one number, and the upper's share is taken off later.
            a += bits.to(a.dtype)
            b += a
            c += b
            if PER_LANE == 2:
                upper_a += bits >> 16
                upper_b += upper_a
                upper_c += upper_b
            for half in tl.static_range(PER_LANE):
                x = _value(bits >> (16 * half), FORMAT)
                zeros += (x == 0).to(tl.int32)
                low, high = tl.minimum(low, x), tl.maximum(high, x)
                total += x
                squares += x * x

    per_lane = rounds * _UNROLL * PER_LANE
    end = start + per_lane * LANES + lanes * PER_LANE
    if PER_LANE == 1:
        s0, s1, s2 = _weighted(a, b, c, end, WIDTH)
    else:
        s0, s1, s2 = _weighted(a - (upper_a << 16), b - (upper_b << 16), c - (upper_c << 16), end, WIDTH)
        upper_s0, upper_s1, upper_s2 = _weighted(upper_a, upper_b, upper_c, end + 1, WIDTH)
        s0, s1, s2 = s0 + upper_s0, s1 + upper_s1, s2 + upper_s2
        parity = (parity ^ parity >> 16) & 0xFFFF
    all_squares = tl.sum(squares, 0)
    only_zeros = tl.sum(zeros, 0) == per_lane * LANES
    sound = (all_squares < _INF) & ((all_squares >= _SMALLEST_SOUND_SQUARES) | only_zeros)
    per_lane = tl.where(sound, per_lane, 0)
    none = tl.zeros([LANES], tl.int32)
    _store_counts(row, none + per_lane, none, none, zeros)
    _store_fingerprint(row, s0, s1, s2, parity)
    _store_values(row, low, high, total, squares)
    return per_lane * LANES


@triton.jit
def _scan_carefully(
    row: tl.tensor,
    address: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    hole: tl.tensor,
    hole_size: tl.tensor,
    FORMAT: tl.constexpr,
    BYTES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """In float64 and with masks, from `start` up to `stop`, but for the hole that was read quickly."""
    NARROW: tl.constexpr = tl.uint8 if BYTES == 1 else tl.uint16
    WIDE: tl.constexpr = tl.uint64 if BYTES == 8 else tl.uint32
    VALUE: tl.constexpr = tl.float32 if BYTES < 4 or FORMAT == "float32" else tl.float64
    elements = address.to(tl.pointer_type(NARROW if BYTES < 4 else WIDE))
    left = (stop - start).to(tl.int32) - hole_size
    count, parity = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.uint32)
    nans, infs, zeros = count, count, count
    s0 = tl.zeros([LANES], tl.int64)
    s1, s2 = s0, s0
    low, high = tl.full([LANES], _INF, VALUE), tl.full([LANES], -_INF, VALUE)
    total, squares = tl.zeros([LANES], tl.float64), tl.zeros([LANES], tl.float64)
    for first in range(0, left, LANES):
        index = first + tl.arange(0, LANES)
        present = index < left
        position = start + index
        position += tl.where(position < hole, 0, hole_size)
        bits = tl.load(elements + position, present, 0).to(WIDE)
        PER_ELEMENT: tl.constexpr = 2 if BYTES == 8 else 1
        for half in tl.static_range(PER_ELEMENT):
            word, place = (bits >> (32 * half)).to(tl.uint32), position * PER_ELEMENT + half
            parity ^= word
            weighted = word.to(tl.int64) * place
            s0, s1, s2 = s0 + word.to(tl.int64), s1 + weighted, s2 + weighted * place
        x = _value(bits, FORMAT)
        finite = present & (tl.abs(x) < _INF)
        count += present.to(tl.int32)
        nans += (x != x).to(tl.int32)
        infs += (tl.abs(x) == _INF).to(tl.int32)
        zeros += (present & (x == 0)).to(tl.int32)
        low, high = tl.minimum(low, tl.where(finite, x, _INF)), tl.maximum(high, tl.where(finite, x, -_INF))
        wide = tl.where(finite, x, 0.0).to(tl.float64)
        total += wide
        squares += wide * wide
    _store_counts(row, count, nans, infs, zeros)
    _store_fingerprint(row, s0, s1, s2, parity)
    _store_values(row, low, high, total, squares)


@triton.jit(do_not_specialize=["tensors", "first_chunk"])
def scan(
    table: tl.tensor,
    tensors: tl.tensor,
    first_chunk: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    BYTES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program for each chunk. It writes two rows, of which one with a count of 0 is to be left out."""
    PER_LOAD: tl.constexpr = LANES * 4 // BYTES
    CHUNK: tl.constexpr = PER_LOAD * LOADS_PER_CHUNK
    chunk = first_chunk + tl.program_id(0)
    tensor, beyond = chunk * 0, chunk * 0 + tensors
    while beyond - tensor > 1:
        middle = (tensor + beyond) // 2
        starts_later = tl.load(table + 3 * middle + 2) > chunk
        tensor, beyond = tl.where(starts_later, tensor, middle), tl.where(starts_later, middle, beyond)
    line = table + 3 * tensor
    address, count = tl.load(line), tl.load(line + 1)

    # Chunks are cut at aligned addresses, since a view into a gradient bucket can start anywhere.
    cut = (chunk - tl.load(line + 2)) * CHUNK - address % ALIGNMENT // BYTES
    start, stop = tl.maximum(cut, 0), tl.minimum(cut + CHUNK, count)
    aligned = tl.where(cut < 0, cut + ALIGNMENT // BYTES, cut)
    rounds = (tl.maximum(stop - aligned, 0) // (PER_LOAD * _UNROLL)).to(tl.int32)
    row = rows + chunk.to(tl.int64) * 2 * ROW
    done = chunk * 0
    if FORMAT == "float32" or (FORMAT == "bfloat16" or FORMAT == "float16"):
        if rounds > 0:
            done = _scan_quickly(row, address + aligned * BYTES, aligned, rounds, FORMAT, LANES)
        else:
            tl.store(row, 0)
    else:
        tl.store(row, 0)
    if done < stop - start:
        # Narrower, so that its wide sums do not set the number of registers.
        _scan_carefully(row + ROW, address, start, stop, aligned, done, FORMAT, BYTES, LANES // 2)
    else:
        tl.store(row + ROW, 0)


@triton.jit
def join(table: tl.tensor, rows: tl.tensor, results: tl.tensor, LANES: tl.constexpr) -> None:
    """One program for each tensor."""
    tensor = tl.program_id(0)
    stop = 2 * tl.load(table + 3 * tensor + 5)
    count = tl.zeros([LANES], tl.int64)
    nans, infs, zeros, s0, s1, s2, parity = count, count, count, count, count, count, count
    low, high = tl.full([LANES], _INF, tl.float64), tl.full([LANES], -_INF, tl.float64)
    total, squares = tl.zeros([LANES], tl.float64), tl.zeros([LANES], tl.float64)
    for first in range(2 * tl.load(table + 3 * tensor + 2), stop, LANES):
        index = first + tl.arange(0, LANES).to(tl.int64)
        row = rows + index * ROW
        counted = tl.load(row, index < stop, 0)
        used = counted > 0
        count += counted
        nans += tl.load(row + 1, used, 0)
        infs += tl.load(row + 2, used, 0)
        zeros += tl.load(row + 3, used, 0)
        s0 += tl.load(row + 4, used, 0)
        s1 += tl.load(row + 5, used, 0)
        s2 += tl.load(row + 6, used, 0)
        parity ^= tl.load(row + 7, used, 0)
        floats = row.to(tl.pointer_type(tl.float64)) + 8
        low = tl.minimum(low, tl.load(floats, used, _INF))
        high = tl.maximum(high, tl.load(floats + 1, used, -_INF))
        total += tl.load(floats + 2, used, 0.0)
        squares += tl.load(floats + 3, used, 0.0)
    result = results + tensor * ROW
    _store_counts(result, count, nans, infs, zeros)
    _store_fingerprint(result, s0, s1, s2, parity)
    _store_values(result, low, high, total, squares)
