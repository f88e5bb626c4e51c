"""2:4 weights and their products, through cuSPARSELt."""

from ltbind._library import packed

__path__.append(packed.folder_of(__name__))
