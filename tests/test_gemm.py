"""Every format, layout and schedule against the float64 reference.

Each case is a kernel to compile, so the lists cover each value, and the pairs that share code, but not all products.
"""

from cases import Case, check
from routes import CPU, DECODE, HOPPER, MULTISTAGE, PLANNED, PORTABLE, ROUTES, Route, on_pairs, routes_of

# What the decode pipeline takes, as well as the Hopper one.
ALONG_K = [
    Case("int4", "RSR", (128, 1), "bf16", "bf16", (70, 264, 520), bias="bf16"),
    Case("int4", "CSC", (32, 1), "fp16", "fp16", (21, 141, 333), zeros=True, out_order="C"),
    Case("int4", "RCC", (64, 1), "fp32", "bf16", (67, 136, 417), zeros=True, out="fp32", others="odd"),
    Case("pk_int4", "RCR", (128, 8), "fp32", "fp16", (9, 200, 640), bias="fp32"),
    Case("pk_int4", "CCC", (96, 3), "e4m3", "bf16", (83, 75, 301), zeros=True, out="fp16"),
    Case("pk_int4", "RSC", (-1, 1), "fp16", "bf16", (1, 333, 1100), zeros=True, bias="fp16"),
    Case("e2m1", "RSR", (32, 1), "e8m0", "bf16", (130, 144, 288)),
    Case("e2m1", "CCR", (32, 1), "e8m0", "fp16", (13, 46, 351), out="bf16"),
    Case("int8", "RCR", (-1, 1), "fp32", "fp16", (65, 168, 259), bias="fp16", others="spread"),
    Case("int8", "RSR", (256, 64), "bf16", "bf16", (50, 150, 592), out_order="C"),
    Case("e4m3", "RCR", (128, 128), "fp32", "bf16", (135, 272, 384), storage="tight", others="tight"),
    Case("e4m3", "RCC", (32, 1), "e8m0", "fp16", (5, 130, 270), out="fp32"),
    Case("e5m2", "CCR", (64, 16), "e5m2", "bf16", (40, 97, 200), bias="bf16"),
    Case("e4m3fnuz", "RCC", (-1, -1), "fp32", "bf16", (17, 129, 145)),
    Case("e5m2fnuz", "RCR", (160, 5), "fp32", "fp16", (33, 88, 490)),
    Case("e2m1", "RSR", (16, 1), "e4m3", "bf16", (11, 132, 300), outer="n", bias="bf16"),
    Case("e2m1", "RCC", (16, 1), "e4m3", "fp16", (40, 75, 410), outer="matrix", others="odd"),
    Case("int3", "RSR", (48, 1), "fp32", "fp16", (23, 72, 350), zeros=True),
    Case("int4", "RSR", (16, 1), "bf16", "bf16", (35, 136, 300)),
]

# What the Hopper pipeline takes besides.
ACROSS_K = [
    Case("int4", "RRR", (128, 1), "fp16", "fp16", (37, 261, 390), zeros=True, bias="fp16"),
    Case("pk_int4", "CRC", (64, 32), "fp32", "bf16", (131, 152, 263)),
    Case("e2m1", "RRC", (32, 1), "e8m0", "bf16", (7, 135, 230), out_order="C", others="odd"),
    Case("int8", "CRR", (32, 7), "e4m3", "bf16", (24, 140, 161), out="fp32"),
    Case("e4m3", "RRR", (128, 128), "fp32", "bf16", (16, 300, 530), bias="fp32"),
    Case("e5m2", "RRC", (-1, 1), "fp16", "fp16", (66, 72, 140)),
    Case("e4m3fnuz", "CRC", (64, -1), "bf16", "fp16", (50, 131, 199)),
    Case("e5m2fnuz", "RRR", (32, 1), "e8m0", "bf16", (90, 64, 100)),
    Case("e2m1", "RRR", (16, 1), "e4m3", "bf16", (20, 136, 150)),
]

# What only the portable pipeline and the CPU take.
IRREGULAR = [
    Case("int4", "RCR", (7, 3), "fp32", "bf16", (37, 75, 133), zeros=True, storage="odd", others="odd"),
    Case("int4", "RTR", (1, 128), "bf16", "bf16", (19, 270, 141), zeros=True),
    Case("int4", "RSR", (128, 1), "fp32", "fp32", (18, 70, 300), bias="fp32"),
    Case("pk_int4", "RRR", (1, 32), "fp16", "fp16", (66, 101, 70), storage="tight", others="tight"),
    Case("pk_int4", "CCR", (64, 1), "e5m2", "fp32", (35, 67, 131), out="bf16", storage="spread", others="spread"),
    Case("e2m1", "CRC", (16, 5), "e4m3", "bf16", (5, 77, 90), bias="fp16", out_order="C", storage="odd"),
    Case("e2m1", "CTC", (1, 32), "e8m0", "fp16", (33, 100, 45)),
    Case("int8", "RRC", (1, 1), "fp16", "fp32", (3, 65, 67), out="fp16", storage="spread"),
    Case("int8", "CCC", (48, -1), "bf16", "bf16", (70, 33, 100), out="fp32", storage="tight", others="tight"),
    Case("e4m3", "CRR", (5, 128), "e8m0", "fp16", (20, 140, 63), bias="bf16", storage="odd", others="odd"),
    Case("e4m3", "RCC", (1000, 1000), "fp32", "bf16", (1, 90, 257), storage="odd"),
    Case("e5m2", "RCC", (3, 2), "fp32", "fp16", (17, 66, 97), out_order="C", others="spread"),
    Case("e4m3fnuz", "RRR", (1, -1), "fp32", "bf16", (30, 81, 50)),
    Case("e5m2fnuz", "CCR", (33, 17), "bf16", "fp32", (41, 69, 120)),
    Case("int4", "RCR", (24, 3), "bf16", "bf16", (9, 70, 100), zeros=True, outer="k", others="odd"),
    Case("e2m1", "RTR", (1, 16), "e4m3", "bf16", (19, 100, 141), outer="matrix", bias="fp32"),
]

FORMATS = [
    *((route, case) for case in ALONG_K for route in (CPU, *DECODE, *HOPPER, MULTISTAGE[1])),
    *((MULTISTAGE[0], case) for case in ALONG_K[::3]),
    *((route, case) for case in ACROSS_K for route in (CPU, *HOPPER)),
    *((route, case) for case in (*IRREGULAR, ALONG_K[0], ALONG_K[10], ACROSS_K[0]) for route in PORTABLE),
    *((CPU, case) for case in IRREGULAR),
]

INT4 = Case(layout="RSR", bias="bf16")
FP8 = Case("e4m3", block=(128, 128), scale="fp32")
FP16 = Case(block=(32, 1), scale="fp16", a="fp16", zeros=True)
NVFP4 = Case("e2m1", "RSR", (16, 1), "e4m3", outer="n")

# Long K wraps a ring around, and many tiles make a persistent block loop.
SCHEDULES = {
    "hopper_m8_n64_k256_w4_s3_occ2": INT4.but(shape=(19, 600, 1100)),
    "hopper_m16_n128_k128_w8_s4_split2": INT4.but(shape=(21, 200, 1500)),
    "hopper_m32_n128_k64_w4_s3_split3": FP16.but(shape=(45, 141, 900), out_order="C"),
    "hopper_m64_n64_k128_w4_s2_split8": FP8.but(shape=(70, 136, 600), bias="fp32"),
    "hopper_m48_n192_k64_w12_s5": INT4.but(shape=(100, 400, 450), layout="CSR"),
    "hopper_m64_n256_k64_w16_s2": FP8.but(shape=(130, 520, 200)),
    "hopper_m64_n128_k64_w8_s2_raster2": INT4.but(shape=(300, 392, 200)),
    "hopper_m80_n128_k128_w8_s3_cast2": FP16.but(shape=(170, 328, 520)),
    "hopper_m128_n128_k128_w8_s2": FP16.but(shape=(300, 392, 400)),
    "hopper_m64_n256_k64_w8_s3_split2": FP16.but(shape=(70, 300, 330), block=(128, 1), zeros=False),
    "hopper_m128_n256_k64_w8_s3_cast2": INT4.but(shape=(260, 600, 300)),
    "hopper_m96_n128_k64_w8_s4_cast2": FP8.but(shape=(200, 130, 330), layout="CRR"),
    # A short tile of more than one block's share of A, and a block that lies wholly past N.
    "hopper_m64_n64_k128_w4_s3_cast2": INT4.but(shape=(57, 24, 520)),
    "hopper_m32_n64_k64_w4_s3_cast2_raster3": FP8.but(shape=(250, 150, 300)),
    "hopper_m256_n128_k64_w8_s3": INT4.but(shape=(530, 264, 270)),
    "hopper_m32_n256_k64_w8_s3_split2": NVFP4.but(shape=(40, 300, 900)),
    "decode_m4_n48_k64_w4_s2": NVFP4.but(shape=(5, 204, 1100), a="fp16"),
    "decode_m8_n32_k256_w4_s2": NVFP4.but(shape=(5, 77, 2200)),
    "decode_m1_n16_k256_w4_s3": INT4.but(shape=(2, 150, 3400)),
    "decode_m2_n32_k64_w2_s4": FP16.but(shape=(3, 205, 1100)),
    "decode_m4_n48_k128_w8_s1": FP8.but(shape=(4, 300, 2200)),
    "decode_m32_n32_k64_w8_s2": INT4.but(shape=(43, 100, 1200)),
    "portable_m128_n128_k32_w8": INT4.but(shape=(150, 140, 200)),
    "portable_m32_n128_k128_w4": FP16.but(shape=(40, 140, 300), layout="CRC"),
}
SCHEDULED = [(route, case) for config, case in SCHEDULES.items() for route in routes_of(config)]

TINY_SHAPES = [(1, 1, 1), (1, 3, 31), (2, 17, 2), (3, 1, 129), (8, 15, 257), (16, 46, 511)]


@on_pairs(FORMATS)
def test_format(route, case):
    check(route, case)


@on_pairs(FORMATS)
def test_each_weight_keeps_its_value(route, case):
    check(route, case.but(values="one_hot"))


@on_pairs(FORMATS)
def test_nan_and_infinity_reach_their_outputs_and_no_others(route, case):
    check(route, case.but(values="special"))


@on_pairs((CPU, case.with_m(m)) for case in (*ALONG_K, *ACROSS_K, *IRREGULAR) for m in (1, 4, 11, 100))
def test_format_at_other_m(route, case):
    check(route, case)


@on_pairs(SCHEDULED)
def test_schedule(route, case):
    check(route, case)


@on_pairs((route, case.but(shape=(1, case.shape[1] % 16 + 16, 130))) for route, case in SCHEDULED)
def test_schedule_with_less_than_a_tile_of_work(route, case):
    check(route, case)


@on_pairs((route, case.but(shape=(1100, 4096 + case.shape[1], 700))) for route, case in SCHEDULED if not route.is_model)
def test_schedule_with_more_tiles_than_multiprocessors(route, case):
    check(route, case)


@on_pairs((route, FP16.but(shape=shape, bias="fp16")) for shape in TINY_SHAPES for route in (*ROUTES, Route("sm_80")))
def test_tiny_shape(route, case):
    check(route, case)


@on_pairs((route, INT4.but(shape=(m, 136, 520))) for m in (1, 8, 9, 33, 129) for route in (*PLANNED, Route("sm_120")))
def test_planned_config(route, case):
    check(route, case)


@on_pairs((route, Case("int8", "RSR", shape=(5, 40, 200))) for route in HOPPER)
def test_preshuffling_keeps_a_weight_on_the_tuned_pipelines(route, case):
    # Its rows start on 16 bytes before, but only thanks to their padding.
    check(route, case)
