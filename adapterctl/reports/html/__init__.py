"""The registry as a static site, and a verdict or an inspection as one page.

The modules work out what is shown and where it is drawn. The templates write the markup.
"""
