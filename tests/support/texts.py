STORY = (
    "The ferry left the harbour at 6:45, twenty minutes late, with 312 passengers and a crate of "
    "bees. Marta had taken the same crossing every spring since 1998, and she knew that the wind "
    "would turn before noon. She found a seat near the stern, opened her notebook and began to "
    "list what the orchard would need this year: new stakes for the young pears, lime for the "
    "lower field, and somebody to mend the roof of the press.\n\n"
    "def total(prices, tax=0.2):\n    return sum(prices) * (1 + tax)\n\n"
    "Water boils when its vapour pressure equals the pressure of the air above it, which is why "
    "an egg takes longer to cook on a mountain than it does at the level of the sea."
)
AWKWARD = [
    "",
    " ",
    "  two spaces,\ttabs\r\nand\n\n\nlines  ",
    "It's 1234567.89, isn't it? I'LL SEE.",
    "Zażółć gęślą jaźń; 猫と狐 🦊👩‍👩‍👧 مرحبا",
    "nul \0 and del \x7f and \u2028 and \ufeff",
    "the thing and the other " * 40,
]
