import socrel
from socrel_kit.models import register

SCALE = 0.5


class Scaled(socrel.TRGATLayer):
    def forward(self, nodes, edges, graph):
        return super().forward(nodes, SCALE * edges, graph)


@register("mine", like="trgat")
class Mine(socrel.TRGAT):
    def make_layer(self, s):
        return Scaled(s)
