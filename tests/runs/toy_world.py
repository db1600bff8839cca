"""Twelve families of three languages, and an encoder that knows one of their features."""

import zlib

import numpy as np

import jaxprobe

_FAMILIES = (
    "en de nl, fr es it, ru pl cs, fi et hu, tr az kk, ar he mt, id ms jv, ta te ml, sw zu xh, "
    "zh my bo, th lo shn, vi km mnw"
)
CODES = _FAMILIES.replace(",", "").split()
FAMILY = {code: index // 3 for index, code in enumerate(CODES)}
_random = np.random.default_rng(0)
# `order` cuts across families, and the encoder knows it. `inherited` follows them.
ORDER = {code: (index + index // 3) % 2 for index, code in enumerate(CODES)}
_FAMILY_VECTORS, _OWN_VECTORS = _random.normal(size=(12, 16)), _random.normal(size=(36, 16))
_LOCATIONS = _random.uniform(-60, 60, size=(36, 2))


def write(folder, order=ORDER):
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    lines = ["language,family,genus,latitude,longitude,order,inherited,rare"]
    for index, code in enumerate(CODES):
        letters = np.random.default_rng(index).choice(list("abcdefgh "), size=(12, 20))
        (corpus / f"{code}.txt").write_text("".join(f"x{''.join(row)}x\n" for row in letters))
        family, (north, east) = FAMILY[code], _LOCATIONS[index]
        cells = [code, f"F{family}", f"G{index // 2}-{family}", north, east]
        cells += [["OV", "VO"][order[code]], family % 2, int(family == 0)]
        lines.append(",".join(map(str, cells)))
    (folder / "labels.csv").write_text("\n".join(lines))
    return {"corpus": corpus, "labels": folder / "labels.csv"}


def encoder(strength, knowing=1):
    """Its top layer, `knowing`, alone holds `order`. All layers hold the family."""

    def vectors(texts, language):
        seeds = [zlib.crc32(text.encode()) for text in texts]
        noise = np.array([np.random.default_rng(seed).normal(size=16) for seed in seeds])
        base = _FAMILY_VECTORS[FAMILY[language]] + _OWN_VECTORS[CODES.index(language)] + noise
        top = base + strength * ORDER[language] * np.eye(16)[0]
        return dict.fromkeys(range(knowing), base) | {knowing: top}

    return jaxprobe.load_encoder(vectors, version=f"{strength} {knowing}")
