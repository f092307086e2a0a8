int answer(void) { return TENS + ONES; }
