"""The languages on which the named encoders were pretrained, as their makers list them."""

from jaxprobe.encoders.names import ALIASES

# Codes are as Wikipedia's editions have them. A script is given where corpora have a second.
_UNCASED_BERT = (
    "af an ar-Arab ast az azb ba bar be bg bn bpy br bs ca ce ceb cs cv cy da de el en es et eu fa "
    "fi fr fy ga gl gu he hi hr ht hu hy id io is it ja jv ka kk kn ko ky la lb lmo lt lv mg "
    "min-Latn mk ml mr ms my nb nds ne new nl nn no oc pa pl pms pnb pt ro ru scn sco sk sl sq sr "
    "su sv sw ta te tg tl tr tt uk ur uz vi vo war yo zh"
)
_XLM_ROBERTA = (
    "af am ar-Arab as az be bg bn br bs ca cs cy da de el en eo es et eu fa fi fr fy ga gd gl gu "
    "ha he hi hr hu hy id is it ja jv ka kk km kn ko ku ky la lo lt lv mg mk ml mn mr ms my nb ne "
    "nl no om or pa pbt pl ps pt ro ru sa sd si sk sl so sq sr su sv sw ta te th tl tr ug uk ur uz "
    "vi xh yi zh"
)
_BY_SOURCE = {
    ALIASES["mbert"]: f"{_UNCASED_BERT} mn th",
    ALIASES["mbert-uncased"]: _UNCASED_BERT,
    ALIASES["xlm"]: "ar-Arab bg de el en es fr hi ru sw th tr ur vi zh",
    ALIASES["xlmr"]: _XLM_ROBERTA,
    "FacebookAI/xlm-roberta-large": _XLM_ROBERTA,
    # Multilingual MiniLM was distilled from XLM-R, and the paraphrase model starts from it.
    "microsoft/Multilingual-MiniLM-L12-H384": _XLM_ROBERTA,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": _XLM_ROBERTA,
}


def pretraining_languages(source: str) -> list[str]:
    """Empty for an unknown model. A hub id may lack its owner, as the older ones did."""
    found = (codes for id_, codes in _BY_SOURCE.items() if source in (id_, id_.partition("/")[2]))
    return next(found, "").split()
