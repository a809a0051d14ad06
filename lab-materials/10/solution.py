def tolerates(toleration: dict[str, str], taint: dict[str, str]) -> bool:
    value_fits = toleration["operator"] == "Exists" or toleration.get("value") == taint.get("value")
    return toleration["key"] == taint["key"] and value_fits and toleration.get("effect") in (None, taint["effect"])
