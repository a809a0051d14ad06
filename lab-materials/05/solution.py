def plan_upload(local: dict[str, str], remote: dict[str, str]) -> tuple[list[str], list[str]]:
    send = [name for name, digest in local.items() if remote.get(name) != digest]
    return sorted(send), sorted(remote.keys() - local.keys())
