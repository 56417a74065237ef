import equinox as eqx
class Watch: pass
class BackOff(eqx.Module): pass
