"""Generates random Redis commands from templates. Most of the commands are well formed.

A template is a list of tokens, separated by spaces:

- A lowercase token, such as `key`, is a placeholder for a random value.
- `A|B` expands to either `A` or `B`.
- `[A,B c]` expands to at most three options, each of which is `A` or `B c`.

A template is repeated in a list to increase its weight.
"""

import itertools
import re
from random import Random

EXPIRY_OPTIONS = "EX ttl_seconds,PX ttl_millis,EXAT unix_seconds,PXAT unix_millis"
SINGLE_KEY_TEMPLATES = [
    *["SET key value", "HSET key field value [field value]"] * 4,
    *[f"SET key value [NX,XX,GET,KEEPTTL,IFEQ value,{EXPIRY_OPTIONS}]"] * 3,
    f"GETEX key [PERSIST,{EXPIRY_OPTIONS}]",
    *["GET|STRLEN|GETDEL|INCR|DECR|TYPE|PERSIST|HGETALL|HKEYS|HVALS|HLEN key"] * 11,
    *["TTL|PTTL|EXPIRETIME|PEXPIRETIME key"] * 4,
    *["SETNX|GETSET|DELIFEQ|APPEND key value"] * 4,
    *["HGET|HEXISTS|HSTRLEN key field"] * 3,
    "SETEX key ttl_seconds value",
    "PSETEX key ttl_millis value",
    "GETRANGE key index index",
    "SUBSTR key index index",
    "SETRANGE key index value",
    "INCRBY|DECRBY key integer",
    "INCRBYFLOAT key float",
    "EXPIRE key ttl_seconds [NX,XX,GT,LT]",
    "PEXPIRE key ttl_millis [NX,XX,GT,LT]",
    "EXPIREAT key unix_seconds [NX,XX,GT,LT]",
    "PEXPIREAT key unix_millis [NX,XX,GT,LT]",
    "HMSET key field value [field value]",
    "HSET key many_field_value_pairs",
    "HSETNX key field value",
    "HMGET|HDEL key field [field]",
    "HGETDEL key FIELDS 1 field",
    "HGETDEL key FIELDS index field [field]",
    "HINCRBY key field integer",
    "HINCRBYFLOAT key field float",
    "HRANDFIELD key",
    "HRANDFIELD key index [WITHVALUES]",
    "HSCAN key 0 [MATCH pattern,COUNT index,NOVALUES]",
]
# Multi-key commands that the entry port splits across partitions.
CROSS_SLOT_TEMPLATES = [
    "MGET key [key]",
    "MSET key value [key value]",
    "DEL key [key]",
    "UNLINK|EXISTS|TOUCH key [key]",
]
# Multi-key commands whose keys must be in the same slot.
SAME_SLOT_TEMPLATES = [
    "RENAME|RENAMENX key key",
    "COPY key key [REPLACE,DB 0]",
    "LCS key key [LEN,IDX,WITHMATCHLEN,MINMATCHLEN index]",
    "MSETNX key value [key value]",
    f"MSETEX 2 key value key value [NX,XX,KEEPTTL,{EXPIRY_OPTIONS}]",
    "MSETEX index key value",
]
KEYLESS_TEMPLATES = [
    "SCAN 0 [MATCH pattern,COUNT index,TYPE type,NOVALUES]",
    "KEYS pattern",
    "DBSIZE|RANDOMKEY",
    "PING|ECHO|NONESUCH [value]",
]
TRANSACTION_TEMPLATES = ["MULTI"] * 4 + ["WATCH key [key]"] * 4 + ["EXEC|DISCARD|UNWATCH"]
END_TRANSACTION_TEMPLATE = "EXEC|EXEC|EXEC|EXEC|DISCARD"

INT64_MAX = str(2**63 - 1)
INT64_MIN = str(-(2**63))
# Arguments that a mutation inserts. None is a small positive integer: as a TTL, it would make replies depend on timing.
MUTATION_ARGUMENTS = [
    *["", "junk", "0", "-1", "1.5", "+1", "01", " 1", "-0", "a\r\nb"],
    *[INT64_MAX, INT64_MIN, str(2**63), str(2**64)],
]
INTEGERS = ["0", "1", "-1", "7", "100", INT64_MAX, INT64_MIN]
FLOATS = ["0.1", "0.2", "-0.3", "3", "1e3", "5.", ".5", "-0.0", "1e-20", "1e30", "0x10", "inf", "nan", "1e5000", "1 "]
VALUES_BY_PLACEHOLDER = {
    "value": [*INTEGERS, *FLOATS[:6], "", "text", "other text", "007", "0x10", "\x00\r\n\xff"],
    "field": ["a", "b", "c", "ab", "", "\xff"],
    "integer": INTEGERS,
    "float": FLOATS,
    "index": ["0", "1", "1", "2", "3", "20", "-1", "-2", "-20"],
    "type": ["string", "HASH", "list"],
    "pattern": ["*", "", "?", "a*", "*[ab]", "*[^a]", "*[c-a]", "*\\a", "{*}?", "*[", "*[a-", "*\\", "f1*", "**b"],
}
LARGE_HASH_FIELD_COUNT = 150

# TTLs are distinct multiples of this interval, so that both servers order the expiry times alike despite clock skew.
TTL_SPACING_SECONDS = 1000
# Absolute expiry times start at this Unix time, which is later than the expiry time of any generated TTL.
MIN_ABSOLUTE_EXPIRY_SECONDS = 8_000_000_000
EXPIRY_EDGE_CASES = ["0", "-5", INT64_MAX, INT64_MIN]


class CommandGenerator:
    """Generates commands on `keys`. The sequence of commands depends only on the state of `rng`."""

    def __init__(self, rng: Random, keys: list[str]) -> None:
        self.rng = rng
        self.keys = keys
        self.ttl_multipliers = itertools.cycle(rng.sample(range(1, 10**6), 10**4))

    def generate_command(self, template: str, *, allow_mutation: bool) -> list[bytes]:
        """Expands `template` into a command name and its arguments. With `allow_mutation`, some are malformed."""
        tokens = re.sub(r"\[(.*?)\]", self._expand_options, template).split()
        command = []
        for token in tokens:
            command.extend(self._expand_token(token))
        if allow_mutation:
            self._maybe_mutate_command(command)
        return [argument.encode("latin-1") for argument in command]

    def _maybe_mutate_command(self, command: list[str]) -> None:
        """In 4 of 25 calls, appends an argument to `command`, truncates it, or replaces one of its arguments."""
        match self.rng.randrange(25):
            case 0:
                command.append(self.rng.choice(MUTATION_ARGUMENTS))
            case 1:
                new_length = self.rng.randint(1, len(command))
                del command[new_length:]
            case 2 | 3 if len(command) > 1:
                replacement = self.rng.choice(MUTATION_ARGUMENTS)
                argument_index = self.rng.randrange(1, len(command))
                command[argument_index] = replacement

    def _expand_options(self, option_group: re.Match[str]) -> str:
        options = option_group[1].split(",")
        option_count = self.rng.choice([0, 1, 1, 2, 2, 3])
        return " ".join(self.rng.choices(options, k=option_count))

    def _expand_token(self, token: str) -> list[str]:
        match token:
            case "key":
                return [self.rng.choice(self.keys)]
            case "many_field_value_pairs":
                arguments = []
                for field_index in range(LARGE_HASH_FIELD_COUNT):
                    arguments += [f"f{field_index}", str(field_index)]
                return arguments
            case "ttl_seconds":
                return [self._generate_ttl(units_per_second=1)]
            case "ttl_millis":
                return [self._generate_ttl(units_per_second=1000)]
            case "unix_seconds":
                return [self._generate_timestamp(units_per_second=1)]
            case "unix_millis":
                return [self._generate_timestamp(units_per_second=1000)]
            case _ if token in VALUES_BY_PLACEHOLDER:
                return [self.rng.choice(VALUES_BY_PLACEHOLDER[token])]
            case _:
                return [self._generate_keyword(token)]

    def _generate_ttl(self, units_per_second: int) -> str:
        if self.rng.randrange(6) == 0:
            return self.rng.choice(EXPIRY_EDGE_CASES)
        return str(next(self.ttl_multipliers) * TTL_SPACING_SECONDS * units_per_second)

    def _generate_timestamp(self, units_per_second: int) -> str:
        if self.rng.randrange(6) == 0:
            # Unlike a TTL of 1, a timestamp of 1 is always in the past, so it does not depend on timing.
            return self.rng.choice([*EXPIRY_EDGE_CASES, "1"])
        offset = self.rng.randrange(3 * units_per_second)
        return str(MIN_ABSOLUTE_EXPIRY_SECONDS * units_per_second + offset)

    def _generate_keyword(self, token: str) -> str:
        """Chooses one alternative of `token`. One in ten is lowercased, to test case-insensitive parsing."""
        keyword = self.rng.choice(token.split("|"))
        return keyword.lower() if self.rng.randrange(10) == 0 else keyword
