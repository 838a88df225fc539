"""Cards that the test machine need not have."""

from pallas_kernels.mosaic import Card

CARDS = {
    "A100": Card((8, 0), 108, 163 * 1024),
    "RTX 3090": Card((8, 6), 82, 99 * 1024),
    "L4": Card((8, 9), 58, 99 * 1024),
    "H100": Card((9, 0), 132, 227 * 1024),
    "B200": Card((10, 0), 148, 227 * 1024),
    "RTX 5090": Card((12, 0), 170, 99 * 1024),
}
