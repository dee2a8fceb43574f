"""The Textual app: one Screen for each page, with its state, its keys and its drawing. `page_list` names them all."""
