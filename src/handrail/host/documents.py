"""Reading the records that the host keeps outside the journal."""

from collections.abc import AsyncIterator

from handrail.stores.protocol import Document, Page, Store

_PAGE = 500


async def every_document(store: Store, kind: str, tenant: str | None = None) -> AsyncIterator[Document]:
    after = None
    while True:
        documents = await store.documents(kind, Page(tenant, after=after, limit=_PAGE))
        for document in documents:
            yield document
        if len(documents) < _PAGE:
            return
        after = documents[-1].key
