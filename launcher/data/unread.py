"""Detecting data columns that training would ignore although they matter, so that the run can refuse to start.

Most ignored columns are harmless. Four kinds are not: a good-or-bad verdict on the reply, a tie between the replies of
a preference pair, a class label in data that would be trained on as plain text, and media: audio, video,
or images in a column whose name does not say so. In data with images, a question or a reply beside the caption matters
too.

Such columns are recognised mainly by their values. Where the values are ambiguous, the column's name decides. For
example, 0 and 1 are verdicts in a column named `correct`, but not in a column named `id`."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from launcher.data.columns import PAIR_SHAPES, QUESTION_COLUMN, REPLY_COLUMN, plain_name
from launcher.data.images.values import is_surely_an_image, listed_images
from launcher.data.labels import BAD, GOOD, NO, YES, is_label
from launcher.data.messages import MEDIA_NAME
from launcher.data.readers.record import Record
from launcher.data.readers.reshaping import plain_value
from launcher.recipe.schema import Source

_MOST_COLUMNS = 200
# A column is not treated as a label or a rating if it has more than `_MOST_VALUES` distinct values, or a value of more
# than `_LONGEST_VALUE` characters.
_MOST_VALUES = 1000
_LONGEST_VALUE = 60

# Values that do not mark a reply as bad. Values such as "no" and "0" do, but only in a column of ratings.
# `_bad_verdicts` decides whether a column holds ratings from the column's name and from all the values in it.
_NOT_BAD = GOOD | {"neutral", "pending", "unrated", "none", "unknown"}
_TIE = re.compile(r"(tie|tied|draw|equal|same|both|neither|no_preference)(_.*)?|both_?(bad|good)")
# Each `_NAMES_...` pattern matches words in a column's name that suggest what the column holds. This one suggests a
# rating of the reply.
_NAMES_A_VERDICT = re.compile(
    r"label|good|correct|helpful|thumb|feedback|approv|accept|desir|verdict|vote|liked?\b|rating|stars|score|grade"
    r"|quality|reward|prefer|\bok\b|valid(?!ation)|\bpass(e[sd])?\b|success|keep"
)
_NAMES_A_FAULT = re.compile(
    r"bad|wrong|incorrect|unhelpful|undesir|reject|flagged|toxic|unsafe|harmful|spam|invalid"
    r"|(\b|thumbs?)down\b|downvote|error|hallucinat|\bfail"
)
# Matches the names of columns that describe an example, such as `difficulty`, and do not rate its reply. A low or false
# value in such a column does not mark the reply as bad.
_NAMES_A_DESCRIPTION = re.compile(
    r"\b(difficulty|complexity|grade level|synthetic|translated|redacted|multi ?turn|skip prompt|markdown)\b"
    r"|^(has|contains|uses|needs|requires) (code|tools?|math|context|system|reasoning|input)\b"
)
_NEGATION = re.compile(r"\b(not|non|no|free)\b")
_NAMES_A_TIE = re.compile(r"\b(tie|tied|draw)\b")
_NAMES_A_CLASS = re.compile(r"label|class|categor|intent|sentiment|emotion|target|\btags?\b|polarity|topic")
_NAMES_A_NUMBER = re.compile(r"^$|\b(id|idx|index|no|number|row|turns?|fold|count|len|length|n|num|unnamed)\b")
_NAMES_AN_ORIGIN = re.compile(
    r"\b(source|src|origin|lang|language|locale|url|uri|title|dump|split|subset|set|dataset|corpus|licen[cs]e|domain"
    r"|author|date|time|timestamp|year|created|file|filename|path|meta|metadata|score|version|model|tokens|words|page"
    r"|chapter|book|repo|ext|format|name|chunk|section|doc|document|part|shard|size)\b"
)
_MEDIA_VALUE = re.compile(
    r"data:(image|audio|video)/.*|[^\n]*\.(png|jpe?g|gif|webp|bmp|tiff?|heic|avif|wav|mp3|flac|ogg|m4a|opus|aac|mp4|mov"
    r"|avi|mkv|webm)([?#]\S*)?['\"]?\]?",
    re.IGNORECASE,
)
_PLACE_OR_BASE64 = re.compile(r"\S*/\S*|[\w+/=]{200,}|\S+\.pdf|\d+")
# Matches the names of columns that say where an image came from, such as `coco_url`. A name with any other prefix, such
# as `second_image_url` or `mask_url`, may hold another image.
_NAMES_AN_IMAGES_ORIGIN = re.compile(
    r"(.+_)?id|((source|src|origin|original|orig|download|page|web|coco|flickr|thumbnail)_)?"
    r"((image|img|photo|file)_?)?(url|uri|link|file|path|name|filename)s?"
)
_SIDE = re.compile(r"chosen|rejected")


@dataclass
class _Column:
    """The values seen in one column that training does not read.

    `values` becomes None once the values are too many or too long for the column to be a label or a rating.
    """

    name: str
    # The file and line of the first row that has a value.
    first_place: str
    values: Counter[str] | None = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)
    # How many rows have a value.
    filled: int = 0
    # Whether the first media that was found in the column is an image.
    holds_images: bool = False
    # The first value that the column has in a row without images, and that row's file and line.
    first_without_images: tuple[str, str] | None = None
    _first_media: str | None = None
    # The number of values that have several words and end with a media suffix such as .png. Such a value may be a file
    # name with spaces, or just a sentence.
    _wordy_names: int = 0
    _first_wordy_name: str | None = None

    @property
    def place_of_media(self) -> str | None:
        """The file and line of the first row in which this column holds an image, audio or video, or None.

        A value such as "see the file cat.png" could be a file name or a sentence. Such values count as media only if
        they make up over half of the column.
        """
        return self._first_media or (self._first_wordy_name if 2 * self._wordy_names > self.filled else None)

    @property
    def words(self) -> str:
        """The column's name as lower-case words, whether it was in camelCase or snake_case."""
        return plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name)).replace("_", " ")

    def add(self, value: Any, record: Record, has_images: bool) -> None:
        self.filled += 1
        if not has_images and not self.first_without_images:
            self.first_without_images = f"{value!s:.60}", record.place
        if self._first_media is None and _is_media(value, self.name):
            if _may_be_a_sentence(value) and not MEDIA_NAME.fullmatch(self.name):
                self._wordy_names += 1
                self._first_wordy_name = self._first_wordy_name or record.place
            else:
                self._first_media = record.place
            self.holds_images = any(map(is_surely_an_image, listed_images(value)))
        if self.values is None:
            return
        text = plain_value(value) if not isinstance(value, str) or len(value) <= _LONGEST_VALUE else None
        if text is None or len(text) > _LONGEST_VALUE or len(self.values) > _MOST_VALUES:
            self.values = None
        elif text:
            self.values[text] += 1
            if text not in self.first_places:
                self.first_places[text] = record.place


class UnreadColumns:
    """Collects the values of the columns that training does not read.

    Each instance covers the rows of one data source that have one `shape` (data format), such as `alpaca`.
    """

    def __init__(self, source: Source, shape: str, columns: dict[str, str]) -> None:
        self._source = source
        self._shape = shape
        self._parts = columns
        self._columns: dict[str, _Column] = {}
        # The columns that say where a row's image came from, such as a URL beside the image's bytes.
        self._origins: set[str] = set()
        self._settled = set(map(plain_name, source.drop_rows))
        # Set at the first preference pair whose two replies have equal scores. It holds the names of the two score
        # columns, and that row's file and line.
        self._equal_scores: tuple[str, str, str] | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, column in self._columns.items() if column.filled]

    def add(self, record: Record, columns: dict[str, str], has_images: bool) -> None:
        read = columns.values()
        for name, value in record.fields.items():
            if name in read or value is None or (isinstance(value, str | list | dict) and not value):
                continue
            if has_images and _is_an_images_origin(name, value):
                self._origins.add(name)
            if name not in self._columns and len(self._columns) < _MOST_COLUMNS:
                self._columns[name] = _Column(name, record.place)
            if name in self._columns:
                self._columns[name].add(value, record, has_images)
            if self._shape in PAIR_SHAPES and "chosen" in name.lower() and not self._equal_scores:
                self._compare_scores(name, record)

    def problem(self, image_columns: set[str], data_has_images: bool) -> str | None:
        """Return an error message for the first unread column that seems to matter, such as a rating, or else None.

        The message suggests overrides that resolve the problem. `image_columns` names the columns from which any row's
        images were read. Data may have images without such a column, inside its turns.
        """
        if self._equal_scores:
            chosen, rejected, place = self._equal_scores
            dropping = _override(f"data.drop_rows.{chosen}", f"{{{rejected}}}")
            return (
                f"{place} is a tie: {chosen} equals {rejected}. To leave ties out, add {dropping}. {_or_ignore(chosen)}"
            )
        for column in self._columns.values():
            if plain_name(column.name) not in self._settled and (
                problem := self._problem_of(column, image_columns, data_has_images)
            ):
                return f"{problem} {_or_ignore(column.name)}"
        return None

    def question_problem(self) -> str | None:
        """Return an error message if a question or a reply beside the text is unread. Use it for data with images."""
        if self._shape != "text" or self._source.format != "auto" or "text" in self._source.columns:
            return None
        text = self._parts["text"]
        unread = [name for name in self.names if plain_name(name) not in self._settled]
        questions = [name for name in unread if QUESTION_COLUMN.fullmatch(plain_name(name))]
        replies = [name for name in unread if REPLY_COLUMN.fullmatch(plain_name(name))]
        if not questions and not replies:
            return None
        column = self._columns[(questions or replies)[0]]
        prompt = _override("data.columns.prompt", (questions or [text])[0])
        completion = _override("data.columns.completion", (replies or [text])[0])
        return (
            f"{column.first_place} has {column.name}, which is not read if {text} is a caption. For questions and "
            f"replies, add {prompt} {completion}. For captions, add {_override('data.columns.text', text)}."
        )

    def _compare_scores(self, name: str, record: Record) -> None:
        wanted = name.lower().replace("chosen", "rejected")
        other = next((column for column in record.fields if column.lower() == wanted), wanted)
        if _NAMES_A_VERDICT.search(_SIDE.sub("", name.lower())) and plain_name(name) not in self._settled:
            score = plain_value(record.fields[name])
            if re.fullmatch(r"-?[\d.]+", score) and score == plain_value(record.fields.get(other)):
                self._equal_scores = name, other, record.place

    def _problem_of(self, column: _Column, image_columns: set[str], data_has_images: bool) -> str | None:
        is_declared = self._source.format != "auto"
        # If the data has no images, and is either tokenized or has an explicit `data.format`, assume that the user
        # wants only its text. An unread media column is then no error.
        is_text_meant = not data_has_images and (is_declared or "tokens" in self._shape)
        if column.place_of_media and not is_text_meant and column.name not in self._origins:
            return self._unread_media(column)
        if column.name in image_columns and column.first_without_images:
            value, place = column.first_without_images
            return f"{place} has {column.name}={value}, which names no image file, although other rows have images."
        if not column.values or self._shape == "prompt":  # A prompt's other columns are for its reward to read.
            return None
        if column.name.endswith("is_cut"):  # `generate` writes `is_cut` beside `reply`, and likewise for `base_reply`.
            is_of_the_reply = column.name.removesuffix("is_cut") + "reply" in self._parts.values()
            cut = ["true"] if is_of_the_reply and "true" in column.values else []
            return _unwanted(column, cut, "marks a reply that was cut off at --max-new-tokens")
        if self._shape in PAIR_SHAPES:
            return _unwanted(column, _ties(column), "marks a pair whose chosen reply is not the better one")
        if "label" in self._parts:  # The label already says which replies are bad.
            return None
        if self._shape != "text":
            problem = _unwanted(column, _bad_verdicts(column), "marks a reply that should not be learnt")
            if problem and all(map(is_label, column.values)):
                naming = _override("data.columns.label", column.name)
                problem += f" If the model should learn to avoid them, use objective=kto {naming}."
            return problem
        # In data with images, the text is a caption. Another column, such as `style`, then only describes the image,
        # and is not a class label that the model should learn.
        if is_declared or data_has_images or "text" in self._source.columns or not _is_class(column):
            return None
        prompt = _override("data.columns.prompt", self._parts["text"])
        completion = _override("data.columns.completion", column.name)
        return (
            f"{next(iter(column.first_places.values()))} has a text with a class in {column.name}, which plain text "
            f"would leave out. To teach the class, add {prompt} {completion}."
        )

    def _unread_media(self, column: _Column) -> str:
        found = f"{column.place_of_media} has {column.name}, which holds media"
        harm = "the model would learn to write about what it cannot see or hear."
        if not column.holds_images:
            return f"{found}, and only text and images can be trained on: {harm}"
        if "images" in self._parts:
            return f"{found}, but only {self._parts['images']} is read: {harm} List a row's images in one column."
        naming = _override("data.columns.images", column.name)
        return f"{found} that is not read: {harm} To train on these images, add {naming}."


def _is_an_images_origin(name: str, value: Any) -> bool:
    is_text = all(isinstance(one, str) for one in (value if isinstance(value, list) else [value]))
    return is_text and bool(_NAMES_AN_IMAGES_ORIGIN.fullmatch(plain_name(name)))


def _is_media(value: Any, name: str) -> bool:
    if isinstance(value, str):
        if len(value) > _LONGEST_VALUE and " " not in value[:200] and is_surely_an_image(value):
            return True
        if "." in value[-64:] or value.startswith("data:"):
            ends = value if len(value) < 512 else value[:32] + value[-256:]
            if _MEDIA_VALUE.fullmatch(ends.strip()):
                return True
        return bool(MEDIA_NAME.fullmatch(name) and _PLACE_OR_BASE64.fullmatch(value[:1000].strip()))
    if isinstance(value, int | float):
        return False
    if isinstance(value, list):
        return bool(value) and (bool(MEDIA_NAME.fullmatch(name)) or _is_media(value[0], name))
    # A dict may be media. The `datasets` library stores an image or a sound as a dict, and `as_json_value` turns a
    # Python sound or video into `{"python": its class name}`.
    if isinstance(value, dict):
        # A number under the key `bytes` is just a size, and not the content of a media file.
        has_bytes = "bytes" in value and not isinstance(value["bytes"], int | float)
        is_stored = has_bytes or "sampling_rate" in value or _is_media_class(str(value.get("python")))
        is_stored = is_stored or (value.keys() == {"path"} and is_surely_an_image(value))
        return is_stored or bool(MEDIA_NAME.fullmatch(name)) or _is_media(value.get("path") or "", name)
    return bool(MEDIA_NAME.fullmatch(name)) or _is_media_class(type(value).__name__)


def _may_be_a_sentence(value: Any) -> bool:
    """Return whether a value could be a sentence, as opposed to a file name.

    It must have three or more words. A slash or `[` in its first word suggests a path or a list, and rules it out.
    """
    words = value.split(maxsplit=2) if isinstance(value, str) else []
    return len(words) > 2 and not re.search(r"[/\\\[]", words[0])


def _is_media_class(name: str) -> bool:
    return bool(re.search("bytes|Image|Audio|Video", name))


def _spelling(value: str) -> str:
    return re.sub(r"[\s()-]+", "_", value).strip("_\ufe0f") if value != "-1" else value


def _bad_verdicts(column: _Column) -> list[str]:
    """List the column's values that mark a reply as bad. The list is empty if the column does not rate replies."""
    values = {value: _spelling(value) for value in column.values or ()}
    spellings = set(values.values())
    words = column.words
    is_named = bool(_NAMES_A_VERDICT.search(words))
    # In a column with a name such as `toxic`, true or a high score means a bad reply. If the name is negated, as in
    # `non_toxic` or `error_free`, true or a high score means a good reply, as usual.
    is_inverted = bool(_NAMES_A_FAULT.search(words)) != bool(_NEGATION.search(words))
    if spellings & BAD and (is_named or spellings <= BAD | NO | YES | _NOT_BAD):
        return [value for value, spelling in values.items() if spelling in BAD | NO]
    if _NAMES_A_DESCRIPTION.search(words):
        return []
    if spellings <= NO | YES | _NOT_BAD and not _NAMES_A_NUMBER.search(words):
        if is_inverted:
            return [value for value, spelling in values.items() if spelling in YES]
        # If the column holds votes of -1, 0 and 1, then 0 is neutral and only -1 marks a bad reply.
        if "-1" in spellings and (is_named or len(spellings) > 1):
            return ["-1"]
        is_sentiment = "negative" in spellings and "sentiment" in words
        if (is_named or len(spellings) > 1) and not is_sentiment:
            return [value for value, spelling in values.items() if spelling in NO]
    is_scale = len(values) > 1 and all(re.fullmatch(r"-?\d|10|[1-9]\.5", value) for value in values)
    if is_named and is_scale and not re.search(r"label|\b(id|idx|index|count|num|n)\b", words):
        top = 10 if max(map(float, values)) > 5 else 5
        if is_inverted:
            return [value for value in values if float(value) > (top + 1) / 2]
        return [value for value in values if float(value) < top / 2]
    return []


def _ties(column: _Column) -> list[str]:
    """List the column's values that mark a preference pair as a tie, or as having chosen and rejected swapped."""
    values = list(column.values or ())
    if _NAMES_A_TIE.search(column.words):
        return [value for value in values if value in YES]
    is_verdict = len(values) <= 10
    reversed_pairs = ["rejected"] if "rejected" in values and set(values) - {"chosen", "rejected"} <= {"tie"} else []
    return [value for value in values if is_verdict and _TIE.fullmatch(_spelling(value))] + reversed_pairs


def _is_class(column: _Column) -> bool:
    """Return whether a column looks like a class label, judging by its name or by how often its values repeat."""
    values = column.values or Counter[str]()
    words = column.words
    if _NAMES_A_CLASS.search(words):
        return True
    is_repeated = 2 <= len(values) <= values.total() / 2
    return is_repeated and not _NAMES_AN_ORIGIN.search(words) and not _NAMES_A_NUMBER.search(words)


def _unwanted(column: _Column, values: list[str], meaning: str) -> str | None:
    """Return an error message that suggests dropping the rows that a column seems to mark as unfit for training.

    `values` are the column's values that mark such rows. `meaning` says what they seem to indicate, such as "marks a
    reply that should not be learnt". Returns None if `values` is empty.
    """
    if not values or not column.values:
        return None
    count = sum(column.values[value] for value in values)
    written = values[0] if len(values) == 1 else f"[{','.join(map(repr, values))}]"
    return (
        f"{column.first_places[values[0]]} has {column.name}={values[0]}, which looks as if it {meaning} "
        f"({count:,} of {column.values.total():,} rows). To leave those out, add "
        f"{_override(f'data.drop_rows.{column.name}', written)}."
    )


def _or_ignore(name: str) -> str:
    return f"If the rows stand without that column, add {_override('data.ignore_columns', name)}."


def _override(key: str, value: str) -> str:
    return shlex.quote(f"{key}={value}")
