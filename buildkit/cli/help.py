"""What every command shares: a plain --help, and the refusal of a repeated option."""

import re
from typing import Any

from typer.core import TyperCommand

# Typer's notation for a choice, as in <text|json>, and its notes, as in [default: 1; x>=1].
_CHOICE = re.compile(r" [<\[]([\w|]+)[>\]]$")
_NOTE = r"(?:required|[\d.<=]*x[<>]=[\d.]+)"
_NOTES = re.compile(rf"  \[{_NOTE}(?:; {_NOTE})*\]$|(?:; {_NOTE})+(?=\]$)")


class PlainCommand(TyperCommand):
    """The context and the formatter are Click's, which newer Typers keep in a private copy."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # which means that a shell is completing
            self._refuse_repeats(ctx, args)
        return super().parse_args(ctx, args)

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
        """Fail if an option that takes one value is given two, since Click keeps only the last."""
        single = [p for p in self.params if p.param_type_name == "option" and not p.multiple]
        for option in single:
            option.multiple = True  # for one parser, which then collects every value
        parser = self.make_parser(ctx)
        for option in single:
            option.multiple = False
        given = parser.parse_args(list(args))[0]
        for option in single:
            if len(set(given.get(str(option.name), ()))) > 1:
                # The values are left out, since one may hold a password.
                ctx.fail(
                    f"{'/'.join([*option.opts, *option.secondary_opts])} takes one value, but was "
                    "given different ones. Keep one, or run the command once for each."
                )

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[OPTIONS]", *(each.metavar or str(each.name).upper() for each in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                name, text = _CHOICE.sub(r" \1", record[0]), _NOTES.sub("", record[1])
                if each.param_type_name == "argument":
                    name = re.sub(r"[\[\]]", "", each.metavar or name)
                sections.setdefault(each.param_type_name, []).append((name, text))
        for kind, rows in sorted(sections.items()):
            with formatter.section(f"{kind.title()}s"):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if lines := (self.epilog or "").strip().splitlines():
            with formatter.section("Examples" if lines[1:] else "Example"):
                formatter.write("".join(f"  {line.strip()}\n" for line in lines))
