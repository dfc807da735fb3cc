import io
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from boxscore.core.images import (
    ImageMetadata,
    UnreadableImageError,
    convert_pil_image,
    decode_image,
    measure_value_range,
    validate_image,
)
from boxscore.core.samples import count_extra_pages, merge_value_ranges

XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def create_samples(ground, target, dtype):
    """Return 40×20 samples whose left half is `target`."""
    samples = np.full((20, 40, *np.shape(ground)), ground, dtype)
    samples[:, :20] = target
    return samples


def encode_tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


def encode_image(image, image_format, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


RGB_12_BIT = create_samples((1000, 1000, 1000), (3000, 1000, 2000), np.uint16)
FIVE_BANDS = create_samples((10, 10, 10, 900, 900), (30, 10, 20, 0, 0), np.uint16)
MULTI_BAND = {"photometric": "minisblack", "planarconfig": "contig"}
WHITE, PINK = [255, 255, 255], [255, 0, 128]
FILES = {
    "12-bit png": (imagecodecs.png_encode(create_samples(1000, 3000, np.uint16)), WHITE),
    "12-bit rgb png": (imagecodecs.png_encode(RGB_12_BIT), PINK),
    "12-bit rgb lzw": (encode_tiff(RGB_12_BIT, compression="lzw"), PINK),
    "planar": (encode_tiff(RGB_12_BIT.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), PINK),
    "thermal": (encode_tiff(create_samples(29_300, 29_340, np.uint16), byteorder=">"), WHITE),
    "signed": (encode_tiff(create_samples(-900, 40, np.int16)), WHITE),
    "decibels": (encode_tiff(create_samples(-22, -3, np.float32)), WHITE),
    "float64": (encode_tiff(create_samples(0.25, 0.5, np.float64)), WHITE),
    "float rgb": (encode_tiff(RGB_12_BIT.astype(np.float32) / 4000, photometric="rgb"), PINK),
    "five bands": (encode_tiff(FIVE_BANDS, **MULTI_BAND), PINK),
    "infrared as alpha": (encode_tiff(create_samples((0, 0, 0, 30), (*PINK, 90), np.uint8)), PINK),
}


@pytest.mark.parametrize("name", FILES)
def test_the_measured_range_spans_8_bits(name):
    data, expected = FILES[name]
    pixels = decode_image(data, value_range=measure_value_range(data)).pixels
    np.testing.assert_allclose(pixels[0, [0, -1]], [expected, [0, 0, 0]], atol=1)
    assert validate_image(data) == ImageMetadata(40, 20)


def test_without_a_range_the_mapping_of_stored_models_applies():
    assert decode_image(FILES["12-bit png"][0]).pixels[0, 0].tolist() == [12, 12, 12]
    assert decode_image(FILES["12-bit rgb lzw"][0]).pixels[0, 0].tolist() == [11, 3, 7]


@pytest.mark.parametrize(("mode", "image_format"), [("RGB", "TIFF"), ("RGBA", "TIFF"), ("RGBA", "PNG")])
def test_an_8_bit_image_has_no_range_and_is_never_scaled(mode, image_format):
    data = encode_image(Image.new(mode, (8, 8), (10, 20, 30)), image_format)
    assert measure_value_range(data) is None
    assert decode_image(data, value_range=(1000, 3000)).pixels[0, 0].tolist() == [10, 20, 30]


def test_missing_values_and_hot_pixels_do_not_widen_the_range():
    samples = np.tile(create_samples(5, 9, np.float32), (10, 10))
    samples[:30], samples[30:40], samples[50, 50] = -9999, np.nan, 1e6
    data = encode_tiff(samples, extratags=[(42113, "s", 0, "-9999")])
    assert measure_value_range(data) == (5, 9)
    assert decode_image(data, value_range=(5, 9)).pixels[[0, 35, 60], 0, 0].tolist() == [0, 0, 255]


def test_one_outlier_image_does_not_widen_the_merged_range():
    assert merge_value_ranges([(100, 200)] * 50 + [(90, 220)] * 9 + [(0, 65535)]) == (90, 220)


def test_a_multi_band_tiff_is_rotated_by_its_orientation_tag():
    data = encode_tiff(FIVE_BANDS, extratags=[(274, "H", 1, 6)], **MULTI_BAND)
    decoded = decode_image(data, value_range=(10, 30))
    assert decoded.metadata == ImageMetadata(20, 40, 6)
    assert decoded.pixels[[0, -1], 0, 0].tolist() == [255, 0]


def test_a_truncated_multi_band_tiff_is_unreadable():
    with pytest.raises(UnreadableImageError, match="damaged"):
        validate_image(FILES["five bands"][0][:-3000])


def test_extra_pages_are_counted_without_overviews():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for subfile_type in (0, 1, 0, 0):
            writer.write(np.zeros((8, 8), np.uint8), subfiletype=subfile_type, metadata=None)
    assert count_extra_pages(file.getvalue()) == 2


@pytest.mark.parametrize("has_exif", [False, True])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_orientation_in_xmp_is_ignored(image_format, has_exif):
    image, exif = Image.fromarray(create_samples(0, 255, np.uint8)), Image.Exif()
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", XMP.decode())
    exif[0x010F] = "Camera"
    options = {"xmp": XMP, "pnginfo": png_info, "tiffinfo": {700: XMP}} | ({"exif": exif} if has_exif else {})
    data = encode_image(image, image_format, **options)
    assert XMP in data
    decoded = decode_image(data)
    assert decoded.metadata == validate_image(data) == ImageMetadata(40, 20, 1)
    np.testing.assert_allclose(decoded.pixels[0, [0, -1], 0], [255, 0], atol=5)


def test_a_pil_image_is_mapped_like_its_file():
    data = FILES["12-bit png"][0]
    pixels = convert_pil_image(Image.open(io.BytesIO(data)), (1000, 5000)).pixels
    np.testing.assert_array_equal(pixels, decode_image(data, value_range=(1000, 5000)).pixels)


def test_a_heic_photo_is_rotated_once():
    """The file stores 128×64 pixels, red on the left and blue on the right, with orientation 6."""
    decoded = decode_image(Path(__file__).with_name("rotated.heic").read_bytes())
    assert decoded.metadata[:2] == (64, 128)
    np.testing.assert_allclose(decoded.pixels[[0, -1], 0], [(255, 0, 0), (0, 0, 255)], atol=10)
