from gnnprune.pipeline.prune_stage import Deployment

__all__ = ["Deployment"]
