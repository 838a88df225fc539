from scripts.command import dispatch

NAMES = "standard hybrid peer async cpu kv speculation speculation-cpu start server gsm8k perplexity"
NAMES += " training structured schemas replicas experts peer-experts lora formats plot"
dispatch("scripts.bench", {name: name.replace("-", "_") for name in NAMES.split()} | {"async": "streaming"})
