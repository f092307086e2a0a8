"""How each library is built, as data: recipes, their catalog, tuning and test suites."""
