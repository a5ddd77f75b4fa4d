# These pages are read for their results, which are wide.
code-fold: true
page-layout: full
toc: false
