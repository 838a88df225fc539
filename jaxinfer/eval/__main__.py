"""`python -m jaxinfer.eval`: lm-eval's own command, with jaxinfer as its default model."""

import logging
from importlib.util import find_spec

from jaxinfer.system.command import run_command
from jaxinfer.system.progress import waiting

logger = logging.getLogger("jaxinfer")


def main() -> None:
    if not find_spec("lm_eval"):
        raise ValueError("lm-eval is not installed. Run pip install '.[eval]' in jaxinfer's source folder.")
    with waiting("Importing lm-eval"):
        from lm_eval._cli import HarnessCLI
        from lm_eval.config.evaluate_config import EvaluatorConfig
        from lm_eval.utils import setup_logging

    setup_logging()
    harness = HarnessCLI()
    args = harness.parse_args()
    try:
        if args.command == "run":
            with waiting("Importing JAX and lm-eval's evaluator"):  # which --help need not wait for
                import lm_eval.evaluator  # noqa: F401

                import jaxinfer.eval.model  # noqa: F401 (registers the model)
            logger.info("Reading lm-eval's tasks and their data...")

            configured = EvaluatorConfig.load_yaml_config(args.config) if args.config else {}
            args.model = args.model or configured.get("model", "jaxinfer")
        harness.execute(args)
    except (FileNotFoundError, PermissionError) as error:
        raise ValueError(f"{str(error).rstrip('.')}. Check the paths in the flags and task files.") from None


if __name__ == "__main__":
    run_command(main, needs_torch=True)
