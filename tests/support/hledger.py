"""Reads a journal with hledger, which refuses one that does not balance."""

import csv
import io
import os
import shutil
import subprocess
from fractions import Fraction


class Hledger:
    def __init__(self, missing):
        if not shutil.which("hledger"):
            missing("hledger", "apt-get install hledger")

    def rows(self, journal, *arguments):
        command = ["hledger", "--file", "-", *arguments, "--output-format", "csv"]
        done = subprocess.run(
            command, input=journal, capture_output=True, env=os.environ | {"LC_ALL": "C.UTF-8"}
        )
        assert done.returncode == 0, done.stderr.decode()
        return list(csv.DictReader(io.StringIO(done.stdout.decode())))

    def balances(self, journal):
        """Each balance that is not 0 at the end of a month, by month, account and currency."""
        rows = self.rows(journal, "balance", "--monthly", "--historical", "--no-total", "--layout=bare")
        return {
            (column[:7], row["account"], row["commodity"]): Fraction(amount)
            for row in rows
            for column, amount in list(row.items())[2:]
            if Fraction(amount)
        }
