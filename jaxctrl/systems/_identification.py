class IdentifiedModel: pass
