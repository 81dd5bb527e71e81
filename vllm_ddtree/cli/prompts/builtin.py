"""Prompts for a user who brings none. The two lists share nothing."""

DEMO_PROMPT = "Write a Python function that checks whether a number is prime."

PROMPTS = [
    "A ferry carries 45 cars a trip and makes 6 trips a day. How many cars does it carry in 5 "
    "days? Show your steps.",
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Explain why the sea is salty while most lakes are not.",
    "Nadia has $80. She buys 3 notebooks at $4 each and a lamp for $27. How much is left?",
    "Write a Python class for a stack with push, pop and peek, and show how to use it.",
    "Write a polite email that asks a landlord to repair a leaking kitchen tap.",
    "A tank holds 600 litres and loses 15 litres an hour. After how many hours is it half empty?",
    "Add a docstring and type hints to this function:\n\ndef mean(values):\n"
    "    total = 0\n    for value in values:\n        total += value\n"
    "    return total / len(values)",
    "Suggest a plan for a rainy weekend with two small children.",
]

WARM_UP_PROMPTS = [
    "A school orders 12 boxes of 24 pencils for 9 classes. How many pencils does each class get?",
    "Describe how a bicycle's gears make it easier to climb a hill.",
    "Write a Python function that counts the vowels in a string.",
    "Tell a short story about a lighthouse keeper who finds a map.",
    "Tom walks 4 km an hour for 3 hours, then cycles 15 km. How far does he travel in all?",
    "What should someone think about before adopting a dog?",
    "Write a SQL query that lists the five customers with the most orders, and explain it.",
    "Give step-by-step instructions for cooking rice in a pot.",
]
