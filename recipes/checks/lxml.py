"""Parse XML, and evaluate an XPath."""

from lxml import etree

assert etree.fromstring(b'<a><b n="2"/><b n="5"/></a>').xpath("sum(b/@n)") == 7
