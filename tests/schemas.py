"""Twenty JSON schemas, each with a feature of its own."""


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def string(**rules):
    return {"type": "string", "maxLength": 12, **rules}


def array(items, **rules):
    return {"type": "array", "items": items, "maxItems": 3, **rules}


SMALL, FLAG = {"type": "integer", "minimum": -5, "maximum": 120}, {"type": "boolean"}
SCHEMAS = {
    "flat": record(name=string(), age=SMALL),
    "optional": record(["b"], a=FLAG, b=SMALL, c=string()),
    "enum": record(colour={"enum": ["red", "dark green", 3, None]}),
    "const": record(kind={"const": 'say "é"\n'}, done=FLAG),
    "nested": record(person=record(name=string(), home=record(zip=SMALL))),
    "array": array(SMALL, minItems=2),
    "records": record(rows=array(record(id=SMALL, ok=FLAG), minItems=1)),
    "tuple": {"type": "array", "prefixItems": [string(), FLAG], "items": False, "minItems": 2},
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "date": record(day={"type": "string", "format": "date"}),
    "uuid": record(id={"type": "string", "format": "uuid"}),
    "length": record(word=string(minLength=5, maxLength=6)),
    "number": record(share={"type": "number", "exclusiveMinimum": 0, "maximum": 1, "multipleOf": 0.25}),
    "nullable": record(note={"type": ["string", "null"], "maxLength": 8}),
    "anyOf": {"anyOf": [record(ok=FLAG), array(FLAG), SMALL]},
    "oneOf": {
        "oneOf": [record(kind={"const": each}, age=SMALL) | {"additionalProperties": False} for each in ("cat", "dog")]
    },
    "allOf": {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 99, "multipleOf": 7}]},
    "reference": {**record(a={"$ref": "#/$defs/x"}, b={"$ref": "#/$defs/x"}), "$defs": {"x": record(n=SMALL)}},
    "recursive": record(["n"], n=SMALL, next={"$ref": "#"}),
    "map": {
        "type": "object",
        "patternProperties": {"^[a-c]{1,2}$": FLAG},
        "additionalProperties": False,
        "maxProperties": 1,
    },
}
