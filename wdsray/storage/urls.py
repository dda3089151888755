"""URLs as text: splitting, joining and removing secrets. Nothing here does I/O."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from braceexpand import braceexpand

Urls = str | os.PathLike[str] | Iterable["Urls"]
Headers = tuple[tuple[str, str, str], ...]  # Each is (origin, name, value).

PIPE = "pipe:"
WEB = ("http", "https")
SHARD_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
LINES_SUFFIX = re.compile(r"\.(jsonl|ndjson|json)(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)
WILDCARD = re.compile(r"[*?]|\[.+]")

# Not urllib.parse: a password may hold slashes, as AWS keys do, and "?" may be a wildcard.
# So "name:" starts a password unless a port follows.
_NO_PORT = r"(?!\d+[/?])"
_PARTS = r"([a-z][a-z0-9+.-]*)://(?:([^/?]*|[^/:@?\[]+:{}[^@]*)@)?(.*)"
_URL, _S3_URL = (re.compile(_PARTS.format(test), re.I | re.S) for test in (_NO_PORT, ""))
_URL_IN_TEXT = re.compile(r"[a-z][a-z0-9+.-]*://[^\s'\"]+", re.IGNORECASE)
_QUERY = re.compile(r"\?(?=[\w.-]+=)")  # Outside HTTP, any other "?" is a wildcard.
_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:]*\])")  # Not the one in http://[::1]/.
_FSSPEC_CACHE = re.compile(r"(^|(?<=::))(simple|file|block)cache::")  # The node cache does that.
_TAR = re.compile(r"\.(tar|tgz)(\.\w+)*$")
_AZURE = ("abfs", "abfss", "wasb", "wasbs")  # Their "user" is the container.

# Any parameter might be a secret, so names show only these...
_SHOWN = re.compile(r"(id|file|filename|name|path|shard|part|version|versionid|generation)=", re.I)
# ...and any might select a file, so identities leave out only these.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid"
    r"|googleaccessid|access_token|api_?key|sig|s[etpvr]|spr|sip|sk[a-z]+id|sk[tesv])=",
    re.IGNORECASE,
)


class Parts(NamedTuple):
    """`scheme://user@path?query`, where `path` starts with the host or bucket."""

    scheme: str
    user: str
    path: str
    query: str

    def __str__(self) -> str:
        scheme = f"{self.scheme}://" if self.scheme else ""
        return (
            scheme + (self.user and f"{self.user}@") + self.path + (self.query and f"?{self.query}")
        )


@lru_cache(4096)
def split(url: str) -> Parts:
    """The parts of a URL. A plain path or a command is all `path`."""
    match = (_S3_URL if url.startswith("s3") else _URL).fullmatch(url) if "://" in url else None
    if match is None:
        return Parts("", "", url, "")
    scheme, user, rest = match[1].lower(), match[2] or "", match[3]
    if scheme in _AZURE and user and ":" not in user:
        user, rest = "", f"{user}@{rest}"
    if scheme in WEB:
        path, _, query = rest.partition("#")[0].partition("?")
    else:
        path, query, *_ = *_QUERY.split(rest, maxsplit=1), ""
    return Parts(scheme, user, path, query)


def separate(urls: Urls) -> tuple[str, ...]:
    """One string for each path or pattern in nested lists and `a::b`."""
    if isinstance(urls, os.PathLike):
        urls = os.fspath(urls)
    if isinstance(urls, str):
        found = tuple(_SEPARATOR.split(_FSSPEC_CACHE.sub("", urls))) if "::" in urls else (urls,)
    elif isinstance(urls, Iterable) and not isinstance(urls, bytes | dict):
        found = tuple(url for item in urls for url in separate(item))
        if isinstance(urls, set | frozenset):  # A set's order differs between processes.
            found = tuple(sorted(found))
    else:
        raise TypeError(f"urls must be a path, a URL or a list of them, not {type(urls).__name__}")
    if not found or not all(found):
        raise ValueError("urls is empty or has an empty part: give a path, folder, glob or URL")
    return found


def absolute(urls: Urls) -> tuple[str, ...]:
    """Like `separate`, with local paths made to mean the same in any working directory."""
    return tuple(_absolute(url) if is_path(url) else url for url in separate(urls))


def _absolute(url: str) -> str:
    path = local_path(url)  # After a wildcard, a slash means folders only.
    return os.path.join(path, "") if url.endswith("/") and WILDCARD.search(url) else path


def origin(url: str) -> str:
    """The scheme, host and port."""
    parts = split(url)
    return f"{parts.scheme}://{parts.path.partition('/')[0].lower()}"


def bind_headers(headers: Mapping[str, str] | None, urls: Urls) -> Headers:
    """Tie HTTP headers to the hosts that `urls` name, so that no other host is sent them."""
    if not headers:
        return ()
    if not isinstance(headers, Mapping) or not all(
        isinstance(text, str) and text.isprintable() for text in (*headers, *headers.values())
    ):
        raise TypeError("headers: give a dict of text to text, without line breaks")
    hosts = {host for url in separate(urls) for host in braceexpand(origin(url))}
    if not (hosts := {host for host in hosts if split(host).scheme in (*WEB, "hf")}):
        raise ValueError("headers are for http://, https:// and hf:// URLs, and none is given")
    return tuple((host, *header) for host in sorted(hosts) for header in headers.items())


def is_path(url: str) -> bool:
    """Whether this is a plain path or a file:// URL."""
    return split(url).scheme in ("", "file") and not url.startswith(PIPE)


def local_path(url: str) -> str:
    """The absolute path that a plain path or a file:// URL stands for."""
    if url[:7].lower() == "file://":
        url = unquote(re.sub(r"^localhost(?=/)", "", url[7:]))
    path = os.path.expanduser(url)
    if re.search(r"[^./]/\.\.(/|$)", path):  # "link/.." is not the folder that holds the link.
        return os.path.join(os.getcwd(), path)
    return os.path.abspath(path)


def join(folder: str, name: str) -> str:
    """The URL of `name` in `folder`, with the folder's credentials and query."""
    parts = split(folder)
    name = quote(name) if parts.scheme in WEB else name
    slash = "/" if parts.path and not parts.path.endswith("/") else ""
    return str(parts._replace(path=parts.path + slash + name))


def parent(url: str) -> tuple[str, str]:
    """The folder, with the URL's credentials and query, and the name in it."""
    parts = split(url)
    folder, slash, name = parts.path.rpartition("/")
    return str(parts._replace(path=folder or slash)), name


def names_shard(path: str) -> bool:
    """Whether it ends as the name of a tar or of JSON Lines does."""
    return bool(SHARD_SUFFIX.search(path) or LINES_SUFFIX.search(path))


def stem(url: str) -> str:
    """A shard's file name without its suffix."""
    name = re.split(r"[/\s]", split(url).path)[-1] if url.startswith(PIPE) else parent(url)[1]
    return LINES_SUFFIX.sub("", SHARD_SUFFIX.sub("", name))


def sidecar_url(url: str) -> str:
    """Where the index that comes with a shard is written. Other tools pass over hidden files."""
    return sidecar_urls(url)[0]


def sidecar_urls(url: str) -> list[str]:
    """That place, and the one where earlier releases wrote it."""
    parts = split(url)
    folder, slash, name = parts.path.rpartition("/")
    paths = f"{folder}{slash}.wdsray-{name}.index", f"{parts.path}.idx"
    return [str(parts._replace(path=path)) for path in paths]


def redact(url: str) -> str:
    """The URL without anything that might be a secret."""
    if url.startswith(PIPE):
        program = next((word for word in _words(url)[:1] if not re.search(r"[=\s]", word)), "")
        return PIPE + " ... ".join([redact(program), *map(redact, _shards_shown(url))])
    parts = split(url)
    query = "&".join(filter(_SHOWN.match, parts.query.split("&")))
    return str(parts._replace(user="", query=query))


def location(url: str) -> str:
    """The URL without its signature, to identify the file. It may hold secrets: only hash it."""
    if url.startswith(PIPE):
        return _URL_IN_TEXT.sub(lambda match: location(match[0]), url)
    parts = split(url)
    kept = [item for item in parts.query.split("&") if not _SIGNING.match(item)]
    if names_shard(parts.path):  # In /download?token=..., the token is the file.
        kept = [item for item in kept if not item.startswith("token=")]
    return str(parts._replace(user="", query="&".join(sorted(kept))))


def scrub(text: str, url: str) -> str:
    """Another library's message about `url`, without the secrets that it may quote."""
    text = _URL_IN_TEXT.sub(lambda match: redact(match[0]), text.replace(url, redact(url)))
    parts = split(url)
    hidden = [item for item in parts.query.split("&") if not _SHOWN.match(item)]
    secrets = [*parts.user.split(":", 1), *hidden, *(item.partition("=")[2] for item in hidden)]
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) > 4:  # Shorter ones would blank out ordinary words and numbers.
            text = text.replace(secret, "***")
    return text


def paths_named(command: str) -> list[str]:
    """Whatever in a pipe: command might be the path of a tar file, as the shell would expand it."""
    pieces = re.split(r"""[\s'"<>|;&()]+""", command)
    words = {*_words(command), *pieces, *(piece.partition("=")[2] for piece in pieces)}
    return sorted(os.path.expanduser(os.path.expandvars(w)) for w in words if _TAR.search(w))


def _shards_shown(command: str) -> list[str]:
    """The arguments that look like a tar file. Of a quoted command, that is only its last word."""
    words = (re.split(r"""[\s'"]""", word)[-1] for word in _words(command)[1:])
    paths = ((word, split(word).path) for word in words)
    return [word for word, path in paths if _TAR.search(path) and not re.search("[=@]", path)]


def _words(command: str) -> list[str]:
    words = re.findall(r"""(?:'[^']*'|"[^"]*"|\S)+""", command.removeprefix(PIPE))
    return [word.strip("'\"") for word in words]
