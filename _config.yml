# `casebook build` copies book/ and the chapters' pages to a staging folder and builds that.
title: Kernel Casebook
author: the Kernel Casebook's authors
copyright: "2026"
only_build_toc_files: true
exclude_patterns: [assets, downloads]

execute:
  execute_notebooks: "off"

parse:
  myst_enable_extensions: [colon_fence, deflist, dollarmath]

sphinx:
  recursive_update: true
  extra_extensions: [sphinx.ext.autodoc, sphinx.ext.napoleon]
  local_extensions:
    casebook_pages: extensions
    casebook_search: extensions
  config:
    html_static_path: [assets]
    html_css_files: [casebook.css, learning.css]
    html_js_files: [casebook.js, learning.js]
    html_context: {default_mode: auto}
    html_theme_options:
      navbar_persistent: []  # with the default, the phone menu's button does nothing
      use_download_button: false  # a chapter offers its own notebook, not the page's source
      use_fullscreen_button: false
      show_toc_level: 1
      search_bar_text: A symptom, or an error message
    autodoc_default_options: {undoc-members: true}
    autodoc_inherit_docstrings: false
    autodoc_member_order: bysource
    autodoc_mock_imports: [mamba_ssm]
    autodoc_preserve_defaults: true
    autodoc_typehints: none
    default_role: literal  # docstrings put code in single backticks
    napoleon_use_ivar: true
    nitpick_ignore_regex: [["py:.*", ".*"]]
    myst_heading_anchors: 3
    nb_merge_streams: true
    nb_output_stderr: remove  # libraries' warnings; the records keep them
    nb_render_markdown_format: myst
