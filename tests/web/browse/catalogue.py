"""What the catalogue holds. Image n is of the class n % 3, and costs n."""

import csv
import io

from support import HOSTILE

SIZE = 90
CLASSES = ["dog", "church", "boat", HOSTILE, "ñandú", "4x4", "apple", "violin", "bridge", "tiger"]
SUPPLIERS = ["Müller & Söhne", "ACME Ltd", HOSTILE, None, "Müller & Söhne", *(f"maker {n}" for n in range(5))]


def name_of(n):
    return f"{n:06}.jpg"


def names(numbers):
    return [name_of(n) for n in numbers]


def columns_of(n):
    return {
        "price": n,
        "supplier": SUPPLIERS[n % 10],
        "day": f"2025-03-{n % 28 + 1:02}",
        "sale": n % 4 == 0,
        "sizes": [["S", "S", "M"], ["M"], None][n % 3],
        "code": 10**17 + n,
    }


def records(text):
    return list(csv.DictReader(io.StringIO(text)))
