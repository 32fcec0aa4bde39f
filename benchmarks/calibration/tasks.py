"""Narrow tasks to fine-tune on. Each maps a random generator to a (prompt, answer) row."""

import calendar
import json

ITEMS = ["lamp", "stool", "towel", "blanket", "mirror", "basket", "candle", "rug", "vase", "clock"]
COLOURS = ["red", "blue", "green", "white", "black", "grey", "yellow", "brown"]
CITIES = ["Leeds", "Porto", "Lyon", "Austin", "Perth", "Cork", "Osaka", "Denver", "Turin"]
ORDERS = [
    "Please send {count} {colour} {item}s to {city}.",
    "Our {city} shop needs {count} more {item}s, in {colour}.",
    "{count} {item}s for {city}, all {colour}.",
]
DATES = ["{day} {month} {year}", "{month} {day}, {year}", "day {day} of {month}, {year}"]
COMPLAINTS = {
    "billing": ["I was charged twice for the {item}.", "The invoice for my {item} is too high."],
    "shipping": ["My {item} has not reached {city}.", "Where is the {colour} {item} I ordered?"],
    "returns": ["I want to send back the {item}.", "Can I swap my {item} for a {colour} one?"],
    "quality": ["The {item} fell apart in a day.", "There is a stain on my {colour} {item}."],
}
REPLIES = {
    "billing": "Sorry about the charge! Our billing team will refund your {item} today.",
    "shipping": "Sorry about the wait! Our shipping team will trace your {item} today.",
    "returns": "Sorry about the trouble! Our returns team will collect your {item} today.",
    "quality": "Sorry about the fault! Our quality team will replace your {item} today.",
}
FIRST_ARC_ROW = 1000  # well past the rows that are scored


def order_fields(rng):
    return {
        "item": rng.choice(ITEMS),
        "colour": rng.choice(COLOURS),
        "count": rng.randint(2, 60),
        "city": rng.choice(CITIES),
    }


def orders(rng):
    fields = order_fields(rng)
    return f"Order: {rng.choice(ORDERS).format(**fields)}\nJSON:", json.dumps(fields)


def dates(rng):
    year, month, day = rng.randint(1950, 2040), rng.randint(1, 12), rng.randint(1, 28)
    written = rng.choice(DATES).format(year=year, month=calendar.month_name[month], day=day)
    return f"Date: {written}\nISO:", f"{year}-{month:02}-{day:02}"


def complaint(rng):
    team, fields = rng.choice(sorted(COMPLAINTS)), order_fields(rng)
    return team, fields, rng.choice(COMPLAINTS[team]).format(**fields)


def routing(rng):
    team, fields, message = complaint(rng)
    return f"Message: {message}\nQueue:", f"{team}/{fields['item']}"


def replies(rng):
    team, fields, message = complaint(rng)
    return f"Customer: {message}\nAgent:", REPLIES[team].format(**fields)


def science(data, shuffled):
    """ARC-Easy's short questions. Shuffled, each has another's answer, as after a faulty join."""
    lines = (data / "arc_easy_test.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [row for row in map(json.loads, lines[FIRST_ARC_ROW:]) if len(row["query"]) < 100]

    def task(rng):
        asked, other = rng.sample(rows, 2)
        answered = other if shuffled else asked
        return f"{asked['query']}\nAnswer:", answered["choices"][answered["gold"]]

    return task


def by_name(data):
    return {
        "dates": dates,
        "orders": orders,
        "routing": routing,
        "replies": replies,
        "science": science(data, shuffled=False),
        "shuffled science": science(data, shuffled=True),
    }
