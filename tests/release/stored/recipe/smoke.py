import tiny

assert tiny.answer() == 42
