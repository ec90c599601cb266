"""Where a model's chat template comes from: the plan, the files beside the model, or its source repository."""

from collections.abc import Callable, Mapping
from pathlib import Path

from execubench.errors import ExecubenchError, UnavailableError
from execubench.hub.files import HubFile
from execubench.models.chat_template import ChatTemplate, read_chat_template
from execubench.models.locate import fetch_if_there

TEMPLATE = "chat_template.jinja"
CONFIG = "tokenizer_config.json"


def find_template(
    given: str | None, beside: Callable[[str], Path | None], source: HubFile | None
) -> ChatTemplate | None:
    """Return a model's template, or None if it has none.

    Raises:
        UnavailableError: The source repository may have one, and can't be read.
    """
    if given:
        path = Path(given).expanduser()
        is_config = path.suffix.lower() == ".json"
        template = read_chat_template(None, path) if is_config else read_chat_template(path, beside(CONFIG))
        if template is None:
            raise ExecubenchError(f"{path} holds no chat template. Pass a Jinja file or a {CONFIG} that has one.")
        return template
    own = read_chat_template(beside(TEMPLATE), beside(CONFIG))
    return _source_template(source) if source and not own else own


def with_special_tokens(template: ChatTemplate, tokens: Mapping[str, str | None]) -> ChatTemplate:
    """Give a template those of the tokens that it uses and lacks. Else `bos_token` would render as nothing."""
    used = {name: token for name, token in tokens.items() if token and name in template.source}
    return ChatTemplate(template.source, used | dict(template.special_tokens))


def _source_template(source: HubFile) -> ChatTemplate | None:
    try:
        config = fetch_if_there(source.sibling(CONFIG))
        return read_chat_template(None, config) or read_chat_template(fetch_if_there(source.sibling(TEMPLATE)), config)
    except UnavailableError as error:
        raise UnavailableError(
            f"The chat template of {source.repo} can't be had. {error} If it is gated, accept its terms and run "
            "`hf auth login`, or set HF_TOKEN. Or pass a copy with --chat-template."
        ) from None
