"""The dtypes that a checkpoint can name, as torch spells them."""

_SIZES = {
    1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 "
    "bits8 bits1x8 bits2x4 bits4x2 " + " ".join(f"int{bits} uint{bits}" for bits in range(1, 8)),
    2: "int16 uint16 float16 bfloat16 bits16",
    4: "int32 uint32 float32 complex32 bcomplex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEM_SIZES = {dtype: size for size, dtypes in _SIZES.items() for dtype in dtypes.split()}

# Stored as their integers and scales.
QUANTIZED_DTYPES = ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")
