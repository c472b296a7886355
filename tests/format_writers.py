"""Minimal writers of the formats whose libraries only read."""

import struct

import imagecodecs
import numpy as np


def write_czi(path, subblocks, xml="<ImageDocument/>"):
    """Each subblock is (pixels, starts by dimension, reduction factor). Colour is given as RGB."""

    def pack_segment(identifier, data):
        data += bytes(-len(data) % 32)
        return struct.pack("<16sqq", identifier, len(data), len(data)) + data

    body, entries, body_offset = b"", [], 544
    for pixels, starts, factor in subblocks:
        stored = {"X": pixels.shape[1], "Y": pixels.shape[0]}
        dimensions = b"".join(
            struct.pack(
                "<4siifi",
                axis.encode(),
                start,
                stored[axis] * factor if axis in stored else 1,
                0,
                stored.get(axis, 1),
            )
            for axis, start in ({"X": 0, "Y": 0} | starts).items()
        )
        pixel_type = 3 if pixels.ndim == 3 else pixels.itemsize - 1
        fields = b"DV", pixel_type, body_offset + len(body), 0, 0, 2 * (factor > 1), len(dimensions) // 20
        entries.append(struct.pack("<2siqiiB5xi", *fields) + dimensions)
        data = (pixels[..., ::-1] if pixels.ndim == 3 else pixels).tobytes()
        body += pack_segment(
            b"ZISRAWSUBBLOCK", struct.pack("<iiq", 0, 0, len(data)) + entries[-1].ljust(240, b"\0") + data
        )
    metadata_offset = body_offset + len(body)
    body += pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml.encode())
    header = struct.pack("<ii44xqq", 1, 0, body_offset + len(body), metadata_offset).ljust(512, b"\0")
    directory = pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    path.write_bytes(pack_segment(b"ZISRAWFILE", header) + body + directory)
    return path


def write_lif(path, images, claimed_width=None):
    """Each image is uint8 (Z, C, Y, X), with steps of 2, 0.5 and 0.25 micrometres and channels named `dye 0`, ..."""
    elements, blocks = "", b""
    for index, pixels in enumerate(images):
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="8" NameOfMeasuredQuantity="" Min="0" '
            f'Max="255" Unit="" LUTName="Gray" IsLUTInverted="0" BytesInc="{channel * pixels.strides[1]}" BitInc="0">'
            f"<ChannelProperty><Key>DyeName</Key><Value>dye {channel}</Value></ChannelProperty></ChannelDescription>"
            for channel in range(pixels.shape[1])
        )
        shape = (*pixels.shape[:3], claimed_width or pixels.shape[3])
        dimensions = "".join(
            f'<DimensionDescription DimID="{identifier}" NumberOfElements="{shape[axis]}" Origin="0" Unit="m" '
            f'Length="{(shape[axis] - 1) * step}" BytesInc="{np.prod(shape[axis + 1 :], dtype=int)}" BitInc="0"/>'
            for identifier, axis, step in ((1, 3, 0.25e-6), (2, 2, 0.5e-6), (3, 0, 2e-6))
        )
        elements += (
            f'<Element Name="image {index}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
            f"<Dimensions>{dimensions}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{pixels.nbytes}" MemoryBlockID="{index}"/></Element>'
        )
        blocks += struct.pack("<IIBQBI", 112, 16, 42, pixels.nbytes, 42, 1) + str(index).encode("utf-16-le")
        blocks += pixels.tobytes()
    xml = f'<LMSDataContainerHeader Version="2"><Element Name="project"><Children>{elements}</Children></Element>'
    xml += "</LMSDataContainerHeader>"
    path.write_bytes(struct.pack("<IIBI", 112, 2 * len(xml) + 5, 42, len(xml)) + xml.encode("utf-16-le") + blocks)
    return path


def write_nd2(path, pixels, claimed_width=None):
    """`pixels` is uint16 (positions, Y, X, C), with pixels of 0.5 micrometres and channels named `dye 0`, ..."""

    def encode_fields(fields):
        types = {int: "lx_uint32", float: "double", str: "CLxStringW", bool: "bool"}
        return "".join(
            f'<{key} runtype="CLxListVariant">{encode_fields(value)}</{key}>'
            if isinstance(value, dict)
            else f'<{key} runtype="{types[type(value)]}" value="{str(value).lower()}"/>'
            for key, value in fields.items()
        )

    def encode_xml(fields):
        return f'<?xml version="1.0"?><variant version="1.0">{encode_fields({"no_name": fields})}</variant>'.encode()

    def pack_chunk(name, data, name_length=4072):
        return struct.pack("<IIQ", 0x0ABECEDA, name_length, len(data)) + name.ljust(name_length, b"\0") + data

    position_count, height, width, channel_count = pixels.shape
    width = claimed_width or width
    plane = {"uiCompCount": 1, "pFluorescentProbe": {"m_sName": "dye"}}
    planes = {f"a{index}": plane | {"sDescription": f"dye {index}"} for index in range(channel_count)}
    points = {f"_{index:02}": {"dPosX": 0.0, "dPosY": 0.0, "dPosZ": 0.0} for index in range(position_count)}
    chunks = {
        b"ImageAttributes!": encode_xml(
            {"uiWidth": width, "uiHeight": height, "uiComp": channel_count, "uiSequenceCount": position_count}
            | {"uiWidthBytes": 2 * width * channel_count, "uiBpcInMemory": 16, "uiBpcSignificant": 16}
        ),
        b"ImageMetadataSeq|0!": encode_xml(
            {"dCalibration": 0.5, "bCalibrated": True, "dAspect": 1.0}
            | {"sPicturePlanes": {"uiCount": channel_count, "uiCompCount": channel_count, "sPlaneNew": planes}}
        ),
        b"ImageMetadata!": encode_xml({"eType": 2, "uLoopPars": {"uiCount": position_count, "Points": points}}),
        **{b"ImageDataSeq|%d!" % index: bytes(8) + frame.tobytes() for index, frame in enumerate(pixels)},
    }
    content, chunk_map = pack_chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver2.1".ljust(64, b"\0"), 32), b""
    for name, data in chunks.items():
        chunk_map += name + struct.pack("<QQ", len(content), len(data))
        content += pack_chunk(name, data)
    chunk_map += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(content))
    path.write_bytes(content + pack_chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", chunk_map, 32))
    return path


def write_mrxs(path, tiles, side):
    """One level of 2 x 2 PNG tiles of `side` pixels of 0.25 micrometres. `tiles` has the stored ones by index."""
    directory = path.with_suffix("")
    directory.mkdir()
    path.write_bytes(imagecodecs.jpeg8_encode(np.zeros((8, 8, 3), np.uint8)))
    sections = {
        "GENERAL": {"SLIDE_VERSION": "01.02", "SLIDE_ID": "id", "IMAGENUMBER_X": 2, "IMAGENUMBER_Y": 2}
        | {"OBJECTIVE_MAGNIFICATION": 20},
        "HIERARCHICAL": {"INDEXFILE": "Index.dat", "HIER_COUNT": 1, "NONHIER_COUNT": 1}
        | {"HIER_0_NAME": "Slide zoom level", "HIER_0_COUNT": 1, "HIER_0_VAL_0_SECTION": "LEVEL"}
        | {"NONHIER_0_NAME": "Other", "NONHIER_0_COUNT": 1, "NONHIER_0_VAL_0": "Other"},
        "DATAFILE": {"FILE_COUNT": 1, "FILE_0": "Data0000.dat"},
        "LEVEL": {"OVERLAP_X": 0, "OVERLAP_Y": 0, "MICROMETER_PER_PIXEL_X": 0.25, "MICROMETER_PER_PIXEL_Y": 0.25}
        | {"IMAGE_FILL_COLOR_BGR": 0xFFFFFF, "IMAGE_CONCAT_FACTOR": 0, "IMAGE_FORMAT": "PNG"}
        | {"DIGITIZER_WIDTH": side, "DIGITIZER_HEIGHT": side},
    }
    lines = (f"[{name}]\n" + "".join(f"{k}={v}\n" for k, v in fields.items()) for name, fields in sections.items())
    (directory / "Slidedat.ini").write_text("".join(lines))
    data, records = b"", b""
    for index, tile in tiles.items():
        encoded = imagecodecs.png_encode(tile)
        records += struct.pack("<4i", index, len(data), len(encoded), 0)
        data += encoded
    (directory / "Data0000.dat").write_bytes(data)
    (directory / "Index.dat").write_bytes(b"01.02id" + struct.pack("<7i", 15, 0, 19, 0, 27, len(tiles), 0) + records)
    return path
