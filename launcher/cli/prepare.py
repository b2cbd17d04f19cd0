import launcher
from launcher.cli import common


def prepare(
    words: common.RecipeAndOverrides = None,
    tokenize: common.Tokenize = True,
    recipe_dir: common.RecipeDirs = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
) -> None:
    """Download the model, and check and tokenize the data, so that the job needs no network."""
    with common.exiting_on_error(as_json):
        ready = launcher.prepare(
            common.recipe_from(words, recipe_dir), tokenize=tokenize, trust_remote_code=trust_remote_code
        )
    if as_json:
        common.print_json(ready)
    else:
        tokens = f"the tokens in {ready['tokens']}" if tokenize else "the job will tokenize the data"
        print(f"Ready: the weights are in {ready['weights']}, and {tokens}.")
