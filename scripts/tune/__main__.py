from scripts.command import dispatch

dispatch("scripts.tune", {name: name for name in ("tiles", "profile", "collectives")})
